"""`shape_cache.compile` and its handle, for diffusers pipelines and plain PyTorch modules."""

from __future__ import annotations

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import SettingError
from ..runtime.engine import Engine
from ..runtime.routing import Part, attach
from ..runtime.warm_up import Result, warm_entry
from ..settings import Settings
from ..store import Store, open_store, store_folder
from ..warm_list import Entry, Listed, read_entries, result_lines
from .diffusers import around_calls, host_for, is_pipeline, parts_of

log = logging.getLogger("shape_cache")

_handles: weakref.WeakKeyDictionary[Any, weakref.ref[Handle]] = weakref.WeakKeyDictionary()  # by module or pipeline


def compile(
    module: Any,
    store: str | os.PathLike[str] | None = None,
    *,
    vae: bool = False,
    controlnet: bool = False,
    **settings: Any,
) -> Handle:
    """Compiles the repeated blocks of a module, or of a diffusers pipeline's denoisers, in place, as they are called.

    `store` is the folder for the buckets; `vae` and `controlnet` add those of a pipeline; `settings` are the inputs of
    the Compile node. Compiling a module again replaces its earlier handle.
    """
    if not (isinstance(module, nn.Module) or is_pipeline(module)):
        raise TypeError(
            f"shape_cache.compile takes a torch.nn.Module, not a {type(module).__name__}. "
            "It also takes a diffusers pipeline."
        )
    if store is not None and not (isinstance(store, (str, os.PathLike)) and os.fspath(store)):
        raise TypeError(f"store must be the path of a folder, not {store!r}.")
    for name, value in {"vae": vae, "controlnet": controlnet}.items():
        if not isinstance(value, bool) or (value and not is_pipeline(module)):
            raise SettingError(f"{name} must be True or False, and True only with a pipeline.")
    checked, pipeline = Settings.named(settings), module if is_pipeline(module) else None
    parts = parts_of(pipeline, vae=vae, controlnet=controlnet) if pipeline else [Part(module, host_for(module))]
    owned = [module, *(part.module for part in parts)]
    for earlier in filter(None, (_handles[owner]() for owner in owned if owner in _handles)):
        earlier.remove()
    handle = Handle(parts, open_store(store or store_folder()), checked, pipeline)
    _handles.update(dict.fromkeys(owned, weakref.ref(handle)))
    return handle


def _log_progress(done: int, total: int, result: Result) -> None:
    log.info("Shape Cache warm-up, %d of %d: %s", done, total, result_lines([result])[-1])


class Handle:
    def __init__(self, parts: list[Part], store: Store, settings: Settings, pipeline: Any = None) -> None:
        self._engine, self._undo = Engine(lambda: store, per_thread=True), contextlib.ExitStack()
        self._engine.settings = settings
        self._targets = [part.target(self._engine) for part in parts]
        for part, target in zip(parts, self._targets, strict=True):
            for interceptor in attach(self._engine, part, target):
                self._undo.callback(interceptor.remove)
        if pipeline:
            self._undo.callback(around_calls(pipeline, self.run))

    def freeze(self) -> None:
        """From the next run on nothing is built, however few runs there have been."""
        self._engine.settings = replace(self._engine.settings, freeze_after_warmup=True, warmup_runs=0)

    def thaw(self) -> None:
        """From the next run on misses are built again, whatever `freeze_after_warmup` was."""
        self._engine.settings = replace(self._engine.settings, freeze_after_warmup=False)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Makes all of this thread's calls inside the `with` block one run."""
        with self._engine.joining() as job:
            for target in self._targets:
                self._engine.run_of(job, target)
            yield

    def warm(
        self,
        sizes: Listed,
        call: Callable[[Entry], Any],
        *,
        batches: Listed = "",
        frames: Listed = "",
        guidance: str = "off",
        favourites: Listed = "",
        progress: Callable[[int, int, Result], bool | None] | None = None,
    ) -> list[Result]:
        """Builds what is missing, even if frozen. `call` runs the model once at an entry's size.

        `progress` gets the number of entries done, of all entries, and the last result. If it returns False, the rest
        is left out.
        """
        entries, results = read_entries(sizes, batches, frames, guidance, favourites), []
        with self._engine.joining(apart=True) as job, torch.no_grad():
            for entry in entries:
                results.append(warm_entry(job, entry, self.run()(call), self._targets[-1].model.host.process))
                if (progress or _log_progress)(len(results), len(entries), results[-1]) is False:
                    job.counts = False
                    break
        return results

    def wait(self, timeout: float | None = None) -> bool:
        """Until background builds and uploads are done, which would end with the process. False after `timeout`."""
        began = time.monotonic()
        are_built = self._engine.builder.wait(timeout)
        return are_built and self._engine.caches.store.wait(timeout and max(began + timeout - time.monotonic(), 0))

    def report(self) -> dict[str, Any]:
        """`{"models": [...], "runs": [...], "background": [...], "store": {...}}`, as the status route gives it."""
        return self._engine.status()

    def remove(self) -> None:
        """Gives back the untouched module or pipeline. The store keeps its buckets."""
        self._undo.close()
