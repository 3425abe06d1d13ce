"""Follows the WebUI's generations. A model is routed to the engine only while one is under way."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shape_cache.caches import Caches
from shape_cache.catalogue import Catalogue
from shape_cache.environment import Ambient
from shape_cache.errors import ShapeCacheError
from shape_cache.interception import Interceptor
from shape_cache.job import Job, Part, attach
from shape_cache.pipelines import is_pipeline, parts_of
from shape_cache.record import RunRecord
from shape_cache.report import Report
from shape_cache.run import finish
from shape_cache.settings import Settings
from shape_cache.store import open_store

from .forge import ForgeHost


class Generations:
    def __init__(self, folder: Path, max_size: str) -> None:
        self.caches = Caches(lambda: open_store(folder, max_size))
        self.last: list[RunRecord] = []
        self._job: Job | None = None
        # Weak, since a hires pass may switch the checkpoint, and the old one has to be freed first.
        self._attached: weakref.WeakKeyDictionary[Any, list[weakref.ref[Interceptor]]] = weakref.WeakKeyDictionary()

    def sample(self, sd_model: Any, settings: Settings) -> None:
        """Before each pass of a generation. Raises ShapeCacheError for a model that it cannot compile."""
        parts = _parts_of(sd_model)
        self._job = self._job or Job(settings, Report())
        for part in parts:
            cache = part.cache(self.caches, settings.policy)
            self._job.run_of(cache, part.label)
            if part.module not in self._attached:
                self._attached[part.module] = list(map(weakref.ref, attach(part, cache, self._joining)))

    def end(self, *, succeeded: bool) -> list[RunRecord]:
        """The runs of the generation under way, if there is one. It leaves the models as they were."""
        job, self._job = self._job, None
        while self._attached:
            for interceptor in filter(None, (reference() for reference in reversed(self._attached.popitem()[1]))):
                interceptor.remove()
        if job is None:
            return []
        finish(job.runs.values(), succeeded=succeeded)
        self.last = [run.record for run in job.runs.values()]
        return self.last

    def models(self, device: torch.device) -> list[dict[str, Any]]:
        return Catalogue(self.caches.store, self.caches.all(), [Ambient.now(device).machine()]).models()

    @contextlib.contextmanager
    def _joining(self, _: bool) -> Iterator[Job]:
        """No hook tells of a generation that fails. One that fails outside its model ends when the next begins."""
        assert self._job
        try:
            yield self._job
        except BaseException:
            self.end(succeeded=False)
            raise


def _parts_of(sd_model: Any) -> list[Part]:
    if is_pipeline(sd_model):
        return parts_of(sd_model)
    if not (hasattr(sd_model, "forge_objects") and "backend.operations" in sys.modules):
        raise ShapeCacheError("it needs Forge, Forge Neo or a WebUI on diffusers, such as SD.Next.")
    model = sd_model.forge_objects.unet.model
    if getattr(model.apply_model, "_torch_compile_wrapper", False):
        raise ShapeCacheError("Torch Compile Integrated has compiled this model. Set its preset to Disable.")
    label = getattr(getattr(sd_model, "sd_checkpoint_info", None), "name", None)
    return [Part(model.diffusion_model, ForgeHost(), label=label)]
