"""The adapter for diffusers pipelines. It knows them by their shape, and imports neither diffusers nor PEFT."""

from .calls import around_calls
from .host import host_for
from .parts import is_pipeline, parts_of

__all__ = ["around_calls", "host_for", "is_pipeline", "parts_of"]
