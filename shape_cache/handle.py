"""`shape_cache.compile`: the host adapter for plain PyTorch modules."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .discovery import RegionPlan, discover
from .dispatch import dispatch
from .host import Host
from .interception import Interceptor
from .model import ModelCache
from .report import Report
from .run import Run, finish
from .settings import Settings
from .store import LocalStore, store_folder

_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()  # by the module's id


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
    handle = _handles[id(module)] = Handle(module, LocalStore(store or store_folder()), checked)
    return handle


class Handle:
    def __init__(self, module: nn.Module, store: LocalStore, settings: Settings) -> None:
        host = Host()
        self._settings = settings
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

    def report(self) -> dict[str, Any]:
        """`{"models": [...], "runs": [...]}`, as the status route gives it."""
        return self._report.to_json([self._model])

    def remove(self) -> None:
        """Gives back the untouched module. The store keeps its buckets."""
        while self._interceptors:
            self._interceptors.pop().remove()

    @contextlib.contextmanager
    def _running(self, *, counts: bool) -> Iterator[Run]:
        if run := self._run.get():
            yield run
            return
        run = Run(self._model, self._settings)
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
