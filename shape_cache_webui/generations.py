"""Follows the WebUI's generations. A model is routed to the engine only while one is under way."""

from __future__ import annotations

import functools
import sys
import weakref
from pathlib import Path
from typing import Any

from shape_cache.blocks.interception import Interceptor
from shape_cache.errors import ShapeCacheError
from shape_cache.hosts.diffusers import is_pipeline, parts_of
from shape_cache.reporting.record import RunRecord
from shape_cache.runtime.engine import Engine
from shape_cache.runtime.routing import Part, attach
from shape_cache.settings import Settings
from shape_cache.store import open_store

from .forge import FORGE, workload


class Generations(Engine):
    def __init__(self, folder: Path, max_size: str) -> None:
        super().__init__(lambda: open_store(folder, max_size))
        self.last: list[RunRecord] = []
        # Weak, since a hires pass may switch the checkpoint, and the old one has to be freed first.
        self._attached: weakref.WeakKeyDictionary[Any, list[weakref.ref[Interceptor]]] = weakref.WeakKeyDictionary()

    def sample(self, sd_model: Any, settings: Settings) -> None:
        """Before each pass of a generation. Raises ShapeCacheError for a model that it cannot compile."""
        parts, self.settings = _parts_of(sd_model), settings
        job = self.job or self.begin()
        for part in parts:
            self.run_of(job, target := part.target(self))
            if part.module not in self._attached:
                self._attached[part.module] = list(map(weakref.ref, attach(self, part, target)))

    def end(self, *, succeeded: bool, cancelled: bool = False) -> list[RunRecord]:
        """It leaves the models as they were."""
        while self._attached:
            for interceptor in filter(None, (reference() for reference in reversed(self._attached.popitem()[1]))):
                interceptor.remove()
        records = super().end(succeeded=succeeded, cancelled=cancelled)
        self.last = records or self.last
        return records


def _parts_of(sd_model: Any) -> list[Part]:
    if is_pipeline(sd_model):
        return parts_of(sd_model)
    if not (hasattr(sd_model, "forge_objects") and "backend.operations" in sys.modules):
        raise ShapeCacheError("it needs Forge, Forge Neo or a WebUI on diffusers, such as SD.Next.")
    model = sd_model.forge_objects.unet.model
    if "_orig_apply_model" in vars(model) or getattr(model.apply_model, "_torch_compile_wrapper", False):
        raise ShapeCacheError("the WebUI's own Torch Compile has compiled this model. Set its preset to Disable.")
    label = getattr(getattr(sd_model, "sd_checkpoint_info", None), "name", None)
    vae = sd_model.forge_objects.vae
    ratio = getattr(vae, "upscale_ratio", None) or vae.downscale_ratio  # only Neo has the first
    ratio = 1 if type(sd_model).__name__ == "PiD" else ratio  # which samples pixels
    return [Part(model.diffusion_model, FORGE, label=label, workload=functools.partial(workload, ratio))]
