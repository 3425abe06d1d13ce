"""For the hosts that own their modules: routes a model's calls, and those of its blocks, to an engine."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.discovery import RegionPlan
from ..blocks.host import Host
from ..blocks.interception import Interceptor
from ..buckets.workload import Workload
from ..reporting.meter import CallKind
from .dispatch import dispatch
from .engine import Engine, Target
from .ordering import observing


@dataclass(frozen=True)
class Part:
    """One model that is to be compiled."""

    module: nn.Module
    host: Host
    kind: str = "model"  # or "vae" or "control_net"
    label: str | None = None
    workload: Callable[[tuple[Any, ...], dict[str, Any]], Workload | None] | None = None  # of a call, if it can be told

    def target(self, engine: Engine) -> Target:
        model = engine.caches.of(self.module, lambda: self.module, engine.settings.policy, self.kind, self.host)
        model.labels.update(filter(None, [self.label]))
        return Target(model, self.label)


def attach(engine: Engine, part: Part, target: Target) -> list[Interceptor]:
    """They are to be removed last to first."""
    module, workload, model = part.module, part.workload, target.model

    def call_model(half: str | None, _: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        device = tensors[0].device if tensors else torch.device("cpu")
        setup = target.label, *((tensor.shape, tensor.dtype) for tensor in tensors)
        kind = CallKind(device, workload(args, kwargs) if workload else None, setup, half)
        return engine.model_call(target, functools.partial(observed, forward), args, kwargs, kind)

    def observed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        assert engine.job
        return observing(engine.run_of(engine.job, target), module, forward, args, kwargs)

    def call_block(plan: RegionPlan, *call: Any) -> Any:
        if job := engine.job:
            return dispatch(engine.run_of(job, target), plan, *call)
        with engine.joining(counts=False) as job:  # past the model's `forward`. One block must not end a warm-up
            return dispatch(engine.run_of(job, target), plan, *call)

    halves = [half for name, half in module.named_children() if name in ("encoder", "decoder") and model.part == "vae"]
    return [
        *(
            Interceptor(module.get_submodule(path), functools.partial(call_block, plan))
            for plan in model.plan.regions
            for path in plan.paths
        ),
        Interceptor(module, functools.partial(call_model, None)),
        *(Interceptor(half, functools.partial(call_model, type(half).__name__)) for half in halves),
    ]
