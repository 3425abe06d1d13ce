"""ComfyUI as the engine sees it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from comfy import cli_args, model_management, ops
from comfy.ldm.modules import attention as comfy_attention
from torch import Tensor, nn

from ..shape_cache.call import Call
from ..shape_cache.errors import Miss
from ..shape_cache.host import Host
from ..shape_cache.machine import package_version
from ..shape_cache.patches import refuse
from . import attention, attention_patches, patches, rope, weights
from .worker_setup import take_flags


class ComfyHost(Host):
    manages_weights = True
    options_argument = "transformer_options"

    def packages(self) -> dict[str, str]:
        version = package_version("comfy-kitchen")
        return {"comfy-kitchen": version} if version else {}

    def decompositions(self, device: torch.device) -> dict[Any, Any]:
        return rope.decompositions() if device.type == "cpu" else {}

    def manages(self, layer: nn.Module) -> bool:
        return isinstance(layer, ops.CastWeightBiasOp)

    def stand_in(self, layer: nn.Module) -> type[nn.Module]:
        return weights.stand_in(layer)

    def disguise(self, stand_in: nn.Module, device: torch.device) -> None:
        weights.disguise(stand_in, device)

    def weights(self, layer: nn.Module, like: Tensor) -> Tensor:
        return weights.cast(layer, like)

    def unpatched_layer(self, layer: nn.Module) -> dict[str, Any]:
        return weights.unpatched(layer)

    def can_repeat(self, layer: nn.Module) -> bool:
        return not weights.is_patched_in_place(layer)

    def check(self, call: Call, scope: str) -> None:
        model_management.throw_exception_if_processing_interrupted()
        refuse((patches.inside_block if scope == "blocks" else patches.inside_model)(call))
        if attention.OVERRIDE not in (call.options or ()) and _prefers_other_attention(call.block):
            raise Miss("the checkpoint chooses its own attention for it")

    def traced_options(self, call: Call) -> Any:
        options = self.unpatched_options(call)
        if not isinstance(options, dict):
            return options
        # In one order, so that a patch which comes and goes changes nothing that torch guards.
        return dict(sorted({**options, attention.OVERRIDE: attention.stand_in}.items(), key=lambda item: str(item[0])))

    def unpatched_options(self, call: Call) -> Any:
        if not isinstance(call.options, dict):
            return call.options
        options = attention_patches.without(call)
        options.pop(attention.OVERRIDE, None)
        return options

    def call_opaque(self, call: Call, target: str, tensors: list[Tensor]) -> Tensor:
        return attention_patches.attend(call, tensors, lambda: attention.call(target, tensors, call.options))

    def unrecorded(self) -> contextlib.AbstractContextManager[Any]:
        """ComfyUI after 0.33 records a model call's allocations, and replays them in the next."""
        pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", contextlib.nullcontext)
        context: contextlib.AbstractContextManager[Any] = pause()
        return context

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return take_flags, (vars(cli_args.args),)

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or bool(model_management.is_oom(error))

    def must_raise(self, error: Exception) -> bool:
        return isinstance(error, model_management.InterruptProcessingException) or self.is_out_of_memory(error)


def _prefers_other_attention(block: nn.Module) -> bool:
    """In ComfyUI after 0.33. Any override, and so the stand-in, would silence that choice."""
    choice = getattr(comfy_attention, "ComfyAttention", None)
    return choice is not None and any(isinstance(part, choice) and part.function for part in block.modules())
