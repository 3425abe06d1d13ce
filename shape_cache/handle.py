"""`shape_cache.compile` and its handle, for diffusers pipelines and plain PyTorch modules."""

from __future__ import annotations

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .caches import Caches
from .errors import SettingError
from .job import Job, Part, attach, builder
from .pipelines import around_calls, host_for, is_pipeline, parts_of
from .report import Report
from .run import Run, finish
from .settings import Settings
from .store import LocalStore, open_store, store_folder
from .warm_list import Entry, Listed, read_entries, result_lines
from .warming import Result, warm_entry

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
    def __init__(self, parts: list[Part], store: LocalStore, settings: Settings, pipeline: Any = None) -> None:
        self._settings, self._store, self._report = settings, store, Report()
        self._job: ContextVar[Job | None] = ContextVar("job", default=None)
        caches, self._undo = Caches(lambda: store), contextlib.ExitStack()
        self._labels = {part.cache(caches, settings.policy): part.label for part in parts}
        for part in parts:
            for interceptor in attach(part, part.cache(caches, settings.policy), self._joining):
                self._undo.callback(interceptor.remove)
        if pipeline:
            self._undo.callback(around_calls(pipeline, self.run))

    def freeze(self) -> None:
        """From the next run on nothing is built, however few runs there have been."""
        self._settings = replace(self._settings, freeze_after_warmup=True, warmup_runs=0)

    def thaw(self) -> None:
        """From the next run on misses are built again, whatever `freeze_after_warmup` was."""
        self._settings = replace(self._settings, freeze_after_warmup=False)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Makes all of this thread's calls inside the `with` block one run."""
        with self._joining(True) as job:
            self._all_runs(job)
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
        with self._new_job(counts=True, warming=True) as job, torch.no_grad():
            runs = self._all_runs(job)
            for entry in entries:
                for run in runs:
                    run.favouring = entry.favourite
                results.append(warm_entry(entry, call, lambda: runs, runs[-1].model.host))
                if (progress or _log_progress)(len(results), len(entries), results[-1]) is False:
                    for run in runs:
                        run.counts = False
                    break
        return results

    def wait(self, timeout: float | None = None) -> bool:
        """Until background builds and uploads are done, which would end with the process. False after `timeout`."""
        began = time.monotonic()
        return builder.wait(timeout) and self._store.wait(timeout and max(began + timeout - time.monotonic(), 0))

    def report(self) -> dict[str, Any]:
        """`{"models": [...], "runs": [...], "background": [...], "store": {...}}`, as the status route gives it."""
        return self._report.to_json(self._labels) | {"background": builder.to_json(), "store": self._store.status()}

    def remove(self) -> None:
        """Gives back the untouched module or pipeline. The store keeps its buckets."""
        self._undo.close()

    def _all_runs(self, job: Job) -> list[Run]:
        return [job.run_of(cache, label) for cache, label in self._labels.items()]

    def _joining(self, counts: bool) -> contextlib.AbstractContextManager[Job]:
        job = self._job.get()
        return contextlib.nullcontext(job) if job else self._new_job(counts=counts)

    @contextlib.contextmanager
    def _new_job(self, *, counts: bool, warming: bool = False) -> Iterator[Job]:
        job, succeeded = Job(self._settings, self._report, warming=warming), False
        token = self._job.set(job)
        try:
            yield job
            succeeded = True
        finally:
            self._job.reset(token)
            finish(job.runs.values(), succeeded=succeeded, counts=counts)
