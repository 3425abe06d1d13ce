"""ComfyUI as the engine sees it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from comfy import cli_args, model_management, model_prefetch, ops
from comfy.ldm.modules import attention as comfy_attention
from torch import fx, nn

from ..shape_cache.call import Call
from ..shape_cache.compiler import Inline, Operation, Site, Tuning
from ..shape_cache.compiler.opaque import UNBIASED
from ..shape_cache.errors import Miss
from ..shape_cache.host import Host
from ..shape_cache.layers import FUSED, layer_kind
from ..shape_cache.machine import package_version
from ..shape_cache.patches import listed_in, names_in, refuse
from ..shape_cache.run import Run
from ..shape_cache.stock import Place
from . import (
    activations,
    attention,
    attention_patches,
    convolutions,
    direct,
    layouts,
    paging,
    patches,
    plain_attention,
    rope,
    weights,
)
from .worker_setup import take_flags


class ComfyHost(Host):
    manages_weights = True
    options_argument = "transformer_options"

    def ingredients(self) -> dict[str, str]:
        version = package_version("comfy-kitchen")
        return super().ingredients() | ({"comfy-kitchen": version} if version else {})

    def tuning(self, device: torch.device) -> Tuning:
        rewrites: list[Callable[[fx.GraphModule], None]] = [activations.keep_with_their_layers]
        rewrites.append(functools.partial(convolutions.add_biases_in_graph, device))
        if device.type == "cuda":
            rewrites.append(layouts.store_queries_by_token)
        return Tuning(rope.decompositions() if device.type == "cpu" else {}, rewrites)

    def manages(self, layer: nn.Module) -> bool:
        return isinstance(layer, ops.CastWeightBiasOp)

    def stand_in(self, layer: nn.Module) -> type[nn.Module]:
        return weights.stand_in(layer)

    def disguise(self, stand_in: nn.Module, device: torch.device) -> None:
        weights.disguise(stand_in, device)

    is_patched = staticmethod(weights.is_patched)
    has_effects = staticmethod(weights.has_effects)
    code_of = staticmethod(weights.code_of)
    weights = staticmethod(weights.of_norm)
    options_state = staticmethod(names_in)

    quick = staticmethod(direct.quick)

    def code_of_calls(self) -> list[Place]:
        # Cancel is among them: a shortcut turns the next call away, and `check` then raises.
        torchs = [(nn.functional, "linear"), (nn.functional, "conv2d")]
        return [(model_management, "interrupt_processing"), *torchs, *plain_attention.code_of_calls()]

    def has_patches(self, options: Any) -> bool:
        return isinstance(options, dict) and bool(attention.OVERRIDE in options or listed_in(options))

    def state_of(self, part: nn.Module) -> Callable[[Any], Hashable] | None:
        if isinstance(part, getattr(comfy_attention, "ComfyAttention", ())):
            return _has_own_attention
        return weights.norm_state if self.manages(part) and layer_kind(part) in FUSED else None

    def layer(self, site: Site, layer: nn.Module, live: Operation, run: Run | None) -> Operation:
        operation = direct.operation_for(site, layer, live, run) if run else live
        if site.kind == UNBIASED:
            return convolutions.without_bias(site, layer, operation, is_direct=operation is not live)
        return activations.before(operation, site) if site.kind in activations.KINDS else operation

    def unpatched_layer(self, layer: nn.Module) -> dict[str, Any]:
        return weights.unpatched(layer)

    rewinder = staticmethod(paging.rewinder)
    check_cancel = staticmethod(model_management.throw_exception_if_processing_interrupted)

    def has_attention_patches(self, options: Any) -> bool:
        return isinstance(options, dict) and (attention.OVERRIDE in options or attention_patches.are_listed(options))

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

    def attention(self, site: Site, call: Call) -> attention_patches.Attention:
        return attention_patches.around(attention.caller(site.target), call)

    def inline_attention(self, site: Site, call: Call) -> Inline | None:
        return None if attention_patches.are_in(call) else plain_attention.inline(site, call.options)

    def unrecorded(self) -> contextlib.AbstractContextManager[Any]:
        """ComfyUI after 0.33 records a model call's allocations, and replays them in the next."""
        pause = getattr(model_prefetch, "pause_malloc_graph", contextlib.nullcontext)
        context: contextlib.AbstractContextManager[Any] = pause()
        return context

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return take_flags, (vars(cli_args.args),)

    def after_failed_call(self) -> None:
        model_prefetch.cleanup_prefetch_queues()

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or bool(model_management.is_oom(error))

    def must_raise(self, error: Exception) -> bool:
        return isinstance(error, model_management.InterruptProcessingException) or self.is_out_of_memory(error)


def _prefers_other_attention(block: nn.Module) -> bool:
    """In ComfyUI after 0.33. Any override, and so the stand-in, would silence that choice."""
    choice = getattr(comfy_attention, "ComfyAttention", None)
    return choice is not None and any(isinstance(part, choice) and _has_own_attention(part) for part in block.modules())


def _has_own_attention(choice: Any) -> bool:
    return bool(choice.function)
