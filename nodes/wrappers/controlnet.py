"""A ControlNet whose model runs through the engine. The loader's object and its module stay as they are."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch
from torch import nn

from ...shape_cache.compiler.modules import shallow_copy
from ...shape_cache.reporting.meter import CallKind
from ...shape_cache.settings import Settings
from ..quirks import workloads
from ..server.state import engine
from .origin import Origin
from .routing import intercepted

log = logging.getLogger("shape_cache")


def compiled_controlnet(control: Any, origin: Origin, settings: Settings) -> Any:
    """The apply nodes copy a ControlNet, and keep only its module. So a second module on the same weights marks it."""
    model = getattr(control, "control_model", None)
    if not isinstance(model, nn.Module):  # a T2I adapter runs once in a job; a Control LoRA has no model until then
        kind = type(control).__name__
        log.warning("Shape Cache: node %s cannot compile a %s, which runs as it is.", origin.node_id, kind)
        return control
    patcher = control.control_model_wrapped
    earlier = getattr(model, "shape_cache_target", None)
    front = shallow_copy(model)
    if earlier is None:
        cls: type = type(model)
        front.__class__ = _compiling_class(cls)
    vars(front).update(
        shape_cache_target=origin.target(patcher, lambda: model, settings, earlier),
        shape_cache_source=(patcher.patches_uuid, getattr(control, "latent_format", None)),
    )
    clone = control.copy()
    clone.control_model = front
    return clone


@functools.cache
def _compiling_class(cls: type[nn.Module]) -> type[nn.Module]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # another pack's node comes after this one
            return cls.forward(self, *args, **kwargs)
        weights, latent_format = self.shape_cache_source
        x = kwargs.get("x", args[0] if args else None)
        # A ControlNet is not told which part of its batch is guidance.
        workload = workloads.of_denoiser(latent_format, x, kwargs.get("context"), None)
        setup = weights, workloads.setup(None, [*args, *kwargs.values()])
        kind = CallKind(getattr(x, "device", torch.device("cpu")), workload, setup)
        routed = functools.partial(intercepted, self)
        return engine.model_call(self.shape_cache_target, cls.__call__, (self, *args), kwargs, kind, routed)

    return type(cls.__name__, (cls,), {"__call__": call})
