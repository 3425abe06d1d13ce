"""`shape_cache.compile`: the host adapter for plain PyTorch modules."""

from __future__ import annotations

import contextlib
import functools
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

from .background.builder import Builder, Schedule
from .discovery import RegionPlan, discover
from .dispatch import dispatch
from .host import Host
from .interception import Interceptor
from .model import ModelCache
from .report import Report
from .run import Run, finish
from .settings import Settings
from .store import LocalStore, open_store, store_folder
from .warm_list import Entry, Listed, read_entries, result_lines
from .warming import Result, warm_entry

log = logging.getLogger("shape_cache")

_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()  # by the module's id
_builder = Builder(Schedule())  # one worker for the whole process


def compile(module: nn.Module, store: str | os.PathLike[str] | None = None, **settings: Any) -> Handle:
    """Compiles the module's repeated blocks in place, as they are first called.

    `store` is the folder for the buckets; `settings` are the inputs of the Compile node. Compiling
    a module again replaces its earlier handle.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"shape_cache.compile takes a torch.nn.Module, not a {type(module).__name__}. "
            "For a diffusers pipeline, pass pipe.transformer or pipe.unet."
        )
    if store is not None and not (isinstance(store, (str, os.PathLike)) and os.fspath(store)):
        raise TypeError(f"store must be the path of a folder, not {store!r}.")
    checked = Settings.named(settings)
    if earlier := _handles.get(id(module)):
        earlier.remove()
    handle = _handles[id(module)] = Handle(module, open_store(store or store_folder()), checked)
    return handle


def _log_progress(done: int, total: int, result: Result) -> None:
    log.info("Shape Cache warm-up, %d of %d: %s", done, total, result_lines([result])[-1])


class Handle:
    def __init__(self, module: nn.Module, store: LocalStore, settings: Settings) -> None:
        host = Host()
        self._settings, self._store = settings, store
        self._model = ModelCache(discover(module, host, settings.scope), settings.policy, host, store)
        self._report = Report()
        self._run: ContextVar[Run | None] = ContextVar("run", default=None)
        self._interceptors = [
            Interceptor(module.get_submodule(path), functools.partial(self._call_block, plan))
            for plan in self._model.plan.regions
            for path in plan.paths
        ]
        self._interceptors.append(Interceptor(module, self._call_model))

    def freeze(self) -> None:
        """From the next run on nothing is built, however few runs there have been."""
        self._settings = replace(self._settings, freeze_after_warmup=True, warmup_runs=0)

    def thaw(self) -> None:
        """From the next run on misses are built again, whatever `freeze_after_warmup` was."""
        self._settings = replace(self._settings, freeze_after_warmup=False)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Makes all of this thread's calls inside the `with` block one run."""
        with self._running(counts=True):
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
        with self._running(counts=True, warming=True) as run, torch.no_grad():
            for entry in entries:
                run.favouring = entry.favourite
                results.append(warm_entry(entry, call, lambda: [run], self._model.host))
                if (progress or _log_progress)(len(results), len(entries), results[-1]) is False:
                    run.counts = False
                    break
        return results

    def wait(self, timeout: float | None = None) -> bool:
        """Until background builds and uploads are done, which would end with the process. False after `timeout`."""
        began = time.monotonic()
        return _builder.wait(timeout) and self._store.wait(timeout and max(began + timeout - time.monotonic(), 0))

    def report(self) -> dict[str, Any]:
        """`{"models": [...], "runs": [...], "background": [...], "store": {...}}`, as the status route gives it."""
        return self._report.to_json([self._model]) | {"background": _builder.to_json(), "store": self._store.status()}

    def remove(self) -> None:
        """Gives back the untouched module. The store keeps its buckets."""
        while self._interceptors:
            self._interceptors.pop().remove()

    @contextlib.contextmanager
    def _running(self, *, counts: bool, warming: bool = False) -> Iterator[Run]:
        if not warming and (run := self._run.get()):
            yield run
            return
        run = Run(self._model, self._settings, _builder, warming=warming)
        self._report.add(run.record)
        token, succeeded = self._run.set(run), False
        try:
            yield run
            succeeded = True
        finally:
            self._run.reset(token)
            finish([run], succeeded=succeeded, counts=counts)

    def _call_model(
        self, _: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        devices = (value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        with self._running(counts=True) as run, run.meter.model_call(next(devices, torch.device("cpu")), None):
            return forward(*args, **kwargs)

    def _call_block(self, plan: RegionPlan, *call: Any) -> Any:
        if run := self._run.get():
            return dispatch(run, plan, *call)
        # Reached past the model's `forward`, as by a VAE's `decode`. One block must not end a warm-up.
        with self._running(counts=False):
            return self._call_block(plan, *call)
