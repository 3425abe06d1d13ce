"""For the hosts that own their modules: routes a model's calls into the runs of the job under way."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .background.builder import Builder, Schedule
from .caches import Caches
from .discovery import RegionPlan
from .dispatch import dispatch
from .fitting import compiled_if_need_be, may_run_eagerly
from .headroom import with_headroom
from .host import Host
from .interception import Interceptor
from .layout import is_too_broadcast
from .model import ModelCache
from .report import Report
from .run import Run
from .settings import Policy, Settings

builder = Builder(Schedule())  # one worker for the whole process


@dataclass(frozen=True)
class Part:
    """One model that is to be compiled."""

    module: nn.Module
    host: Host
    kind: str = "model"  # or "vae" or "control_net"
    label: str | None = None

    def cache(self, caches: Caches, policy: Policy) -> ModelCache:
        cache = caches.of(self.module, lambda: self.module, policy, self.kind, self.host)
        cache.labels.update(filter(None, [self.label]))
        return cache


class Job:
    """One run for each cache that it uses. So two denoisers of one architecture are one run."""

    def __init__(self, settings: Settings, report: Report, *, warming: bool = False) -> None:
        self.settings, self._report, self._warming = settings, report, warming
        self.runs: dict[ModelCache, Run] = {}
        self._lock = threading.Lock()

    def run_of(self, cache: ModelCache, label: str | None) -> Run:
        if run := self.runs.get(cache):
            return run
        with self._lock:
            if cache not in self.runs:
                self.runs[cache] = Run(cache, self.settings, builder, warming=self._warming, label=label)
                self._report.add(self.runs[cache].record)
            return self.runs[cache]


# Gives the job under way, or one for this call alone. The argument is whether that would count towards `warmup_runs`.
Joining = Callable[[bool], contextlib.AbstractContextManager[Job]]


def attach(part: Part, cache: ModelCache, joining: Joining) -> list[Interceptor]:
    """They are to be removed last to first."""
    label = part.label

    def call_model(
        module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        device = tensors[0].device if tensors else torch.device("cpu")
        setup = label, *((tensor.shape, tensor.dtype) for tensor in tensors)
        half = None if module is part.module else type(module).__name__
        with joining(True) as job:
            run = job.run_of(cache, label)
            with run.meter.model_call(device, cache.host.workload(args, kwargs), setup, half) as step:
                if part.kind != "vae" and may_run_eagerly(run, step):
                    return compiled_if_need_be(run, step, forward, args, kwargs, _spare)
                if not any(bucket.overwrites for bucket in cache.live_buckets()):
                    return with_headroom(forward, args, kwargs)
                # A host's model hands its blocks tensors of its own making. A bare module may hand on its arguments.
                spare = _own_lists if cache.host.manages_weights else _spare
                return compiled_if_need_be(run, step, forward, args, kwargs, spare)

    def call_block(plan: RegionPlan, *call: Any) -> Any:
        with joining(False) as job:  # it may be reached past the model's `forward`. One block must not end a warm-up
            return dispatch(job.run_of(cache, label), plan, *call)

    halves = [half for name, half in part.module.named_children() if name in ("encoder", "decoder")]
    return [
        *(
            Interceptor(part.module.get_submodule(path), functools.partial(call_block, plan))
            for plan in cache.plan.regions
            for path in plan.paths
        ),
        *(Interceptor(module, call_model) for module in (part.module, *(halves if part.kind == "vae" else ()))),
    ]


def _spare(value: Any) -> Any:
    """An argument as it is now, whatever the model then does to it."""
    if isinstance(value, torch.Tensor):
        return value if is_too_broadcast(value) else value.clone()
    return _own_lists(value)


def _own_lists(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value
