"""A VAE that decodes and encodes through the engine. It is a copy: the loader's object is shared with other nodes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..shape_cache.discovery import vae_blocks
from ..shape_cache.settings import Settings
from . import workloads
from .host import ComfyHost
from .interception import intercepted
from .jobs import Node
from .origin import Origin
from .state import jobs, models

_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


class VaeHost(ComfyHost):
    def blocks(self, model: nn.Module, scope: str) -> dict[str, nn.Module] | None:
        return vae_blocks(model, self, scope)


_HOST = VaeHost()


def compiled_vae(vae: Any, origin: Origin, settings: Settings) -> Any:
    if not isinstance(getattr(vae, "first_stage_model", None), nn.Module):
        raise TypeError("Shape Cache cannot compile this VAE: it has no model. Does its file hold VAE weights?")
    cache = models.cache_for(vae.patcher, lambda: vae.first_stage_model, settings.policy, origin.part, _HOST)
    earlier = getattr(vae, "shape_cache_node", None)
    clone = copy.copy(vae)
    if earlier is None:
        clone.__class__ = _compiling_class(vae.__class__)  # and not bound methods, since other nodes copy a VAE too
    clone.shape_cache_node = Node.following(earlier, origin, vae.patcher, cache, settings)
    return clone


@functools.cache
def _compiling_class(cls: type) -> type:
    def compiling(name: str) -> Callable[..., Any]:
        method = getattr(cls, name)

        @functools.wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = [*args, *kwargs.values()]
            workload = workloads.of_vae(self, name, inputs[0] if inputs else None)
            with (
                jobs.working(self.shape_cache_node) as run,
                intercepted(self.first_stage_model, run),
                run.meter.model_call(
                    torch.device(self.device), workload, workloads.setup(self.patcher, inputs), name.partition("_")[0]
                ),
            ):
                return method(self, *args, **kwargs)

        return wrapper

    return type(cls.__name__, (cls,), {name: compiling(name) for name in _METHODS if hasattr(cls, name)})
