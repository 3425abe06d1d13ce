"""The adapter for diffusers pipelines. It knows them by their shape, and imports neither diffusers nor PEFT."""

from .calls import around_calls
from .parts import is_pipeline, parts_of

__all__ = ["around_calls", "is_pipeline", "parts_of"]
