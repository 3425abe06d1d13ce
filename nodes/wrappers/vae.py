"""A VAE that decodes and encodes through the engine. It is a copy: the loader's object is shared with other nodes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...shape_cache.reporting.meter import CallKind
from ...shape_cache.settings import Settings
from ..quirks import workloads
from ..server.state import engine
from .origin import Origin
from .routing import intercepted

_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


def compiled_vae(vae: Any, origin: Origin, settings: Settings) -> Any:
    if not isinstance(getattr(vae, "first_stage_model", None), nn.Module):
        raise TypeError("Shape Cache cannot compile this VAE: it has no model. Does its file hold VAE weights?")
    earlier = getattr(vae, "shape_cache_target", None)
    clone = copy.copy(vae)
    if earlier is None:
        clone.__class__ = _compiling_class(vae.__class__)  # and not bound methods, since other nodes copy a VAE too
    clone.shape_cache_target = origin.target(vae.patcher, lambda: vae.first_stage_model, settings, earlier)
    return clone


@functools.cache
def _compiling_class(cls: type) -> type:
    def compiling(name: str) -> Callable[..., Any]:
        method = getattr(cls, name)

        @functools.wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = [*args, *kwargs.values()]
            workload = workloads.of_vae(self, name, inputs[0] if inputs else None)
            setup, half = workloads.setup(self.patcher, inputs), name.partition("_")[0]
            kind = CallKind(torch.device(self.device), workload, setup, half)
            routed = functools.partial(intercepted, self.first_stage_model)
            return engine.model_call(self.shape_cache_target, method, (self, *args), kwargs, kind, routed)

        return wrapper

    return type(cls.__name__, (cls,), {name: compiling(name) for name in _METHODS if hasattr(cls, name)})
