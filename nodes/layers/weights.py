"""ComfyUI's layers, whose weights it moves, casts, pages in and patches, and which a graph therefore never holds."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from comfy import model_management, ops
from torch import Tensor, nn

from ...shape_cache.blocks import stand_ins, stock
from ...shape_cache.blocks.quick import PLAIN_TENSORS
from ...shape_cache.compiler import Site
from ...shape_cache.compiler.modules import CALL_METHODS, has_hooks, is_class_method, unpatched_parameters
from ...shape_cache.compiler.opaque import fetch_weights
from . import gguf_layers

STOCK = ops.disable_weight_init
CAST_FORWARD = "forward_comfy_cast_weights"
_METHODS = (*CALL_METHODS, CAST_FORWARD)
CONVOLUTION_METHODS = (CAST_FORWARD, "_conv_forward")  # a norm has the first
_PLAIN = (*PLAIN_TENSORS, type(None))
PAGED_LORAS = ("weight_lowvram_function", "bias_lowvram_function")
# What dynamic VRAM keeps on a layer. It leads to the weights, and to the whole model's pinned memory.
_PAGING = ("_v", "_v_weight", "_v_bias", "_v_signature", "_prefetch", "_pins", "_pin_state", *PAGED_LORAS)


def stand_in(layer: nn.Module) -> type[nn.Module]:
    kind, cls = stand_ins.layer_kind(layer), type(layer)
    if kind in (stand_ins.Linear, stand_ins.StandIn):  # every quantised linear layer has a forward of its own
        return kind
    if cls.forward is not getattr(STOCK, kind.__name__).forward:  # a causal convolution, say, with another shape
        return stand_ins.StandIn
    if kind not in stand_ins.FUSED or not _is_stock_norm(layer, kind.__name__):
        return kind
    if kind is not stand_ins.GroupNorm and layer.weight is None:
        plain: type[nn.Module] = getattr(nn, kind.__name__)
        return plain
    return stand_ins.FUSED[kind]


def _is_stock_norm(layer: nn.Module, kind: str) -> bool:
    if gguf_layers.is_quantised(layer):
        return False
    known = getattr(STOCK, kind), getattr(nn, kind), *gguf_layers.own_classes(type(layer))
    return stock.is_stock(ops, "run_every_op") and stock.has_stock_methods(type(layer), _METHODS, known)


def code_of(layer: nn.Module) -> list[stock.Place]:
    methods = CALL_METHODS if stand_ins.layer_kind(layer) is stand_ins.Linear else (*CALL_METHODS, *CONVOLUTION_METHODS)
    return [
        (ops, "run_every_op"),
        *stock.places(type(layer), methods),
        *gguf_layers.code_of(layer),
    ]


def is_patched(layer: nn.Module) -> bool:
    state = layer.__dict__
    return unpatched_parameters(layer) is None or (
        CAST_FORWARD in state and not is_class_method(layer, CAST_FORWARD, state[CAST_FORWARD])
    )


def is_cast(layer: Any) -> bool:
    """Whether the layer's `forward` would move, cast or patch its weights first."""
    return bool(layer.comfy_cast_weights or layer.weight_function or layer.bias_function)


def norm_state(layer: nn.Module) -> Hashable:
    """All of the instance that its stand-in depends on."""
    parameters = unpatched_parameters(layer)
    if parameters is None or (CAST_FORWARD in layer.__dict__ and is_patched(layer)):
        return None
    weight, bias = parameters.get("weight"), parameters.get("bias")
    is_plain = type(weight) in _PLAIN and type(bias) in _PLAIN
    return weight is None, bias is None, not is_plain and gguf_layers.is_quantised(layer)


def of_norm(layer: Any, site: Site) -> list[Tensor]:
    if model_management.interrupt_processing:
        ops.run_every_op()
    if not is_cast(layer):
        parameters = unpatched_parameters(layer) or {}
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if weight is not None and (bias is not None or site.tensors == 1):
            return [weight] if bias is None else [weight, bias]
    like = torch.empty(0, dtype=site.dtype, device=site.device)
    with ops.CastBiasWeightContext(layer, like, offloadable=True) as pair:
        found = [weight.as_subclass(Tensor) for weight in pair if weight is not None]
        return [weight.clone() for weight in found] if is_lent(layer, site.device) else found


def is_lent(layer: Any, device: torch.device | None) -> bool:
    """What was paged in, or sent through a stream's buffer, may be gone when its cast ends."""
    return "_v" in layer.__dict__ or layer.weight.device != device


def disguise(stand_in: Any, device: torch.device) -> None:
    """Lumina and others pass a norm to `cast_bias_weight`, and its weight to a fused kernel.

    That function moves the weight, casts it, and hands it to the layer's weight functions. Here it moves and casts
    an empty tensor, and the only weight function is the one that fetches the live weight.
    """
    state = vars(stand_in)
    for name in _PAGING:
        state.pop(name, None)
    if isinstance(stand_in, (stand_ins.RMSNorm, stand_ins.LayerNorm)) and stand_in.elementwise_affine:
        state.update(_placeholders(stand_in.live_path, stand_in.normalized_shape, stand_in.bias is not None, device))


@functools.lru_cache(maxsize=1024)
def _placeholders(path: str, shape: tuple[int, ...], has_bias: bool, device: torch.device) -> dict[str, Any]:
    names = ["weight", "bias"][: 1 + has_bias]
    state: dict[str, Any] = {}
    for row, name in enumerate(names):
        state[name] = placeholder = _Placeholder(path, len(names), shape, row, device)
        state[f"{name}_function"] = [placeholder]
    return {"bias_function": [], **state}


class _Placeholder:
    """Both the weight and its function. It is no tensor, so code that reads a weight itself fails to trace."""

    def __init__(self, path: str, count: int, shape: tuple[int, ...], row: int, device: torch.device) -> None:
        self.path, self.count, self.sizes, self.row, self.device = path, count, shape, row, device

    def to(self, *, dtype: None, copy: bool) -> Tensor:
        if dtype is not None or not copy:
            raise TypeError(f"the weight of {self.path} is read directly")
        return torch.empty(0, device=self.device)

    def __call__(self, like: Tensor) -> Tensor:
        return fetch_weights(self.path, self.count, self.sizes, like)[self.row]


def unpatched(layer: Any) -> dict[str, Any]:
    """Keeps the LoRAs of an offloaded layer, which have no state, and drops other packs' weight functions."""
    kept = {
        name: [function for function in getattr(layer, name) if getattr(function, "is_lowvram_patch", False)]
        for name in ("weight_function", "bias_function")
    }
    weight = getattr(layer, "weight", None)
    if isinstance(weight, Tensor) and (isinstance(weight, ops.QuantizedTensor) or weight.dtype.itemsize == 1):
        # With a weight function the layer does not quantise its input, which would magnify rounding differences.
        kept["weight_function"].append(lambda same: same)
    return kept


def has_effects(layer: Any) -> bool:
    """A LoRA has none, be it added to the weight or to the result."""
    functions = (*layer.weight_function, *layer.bias_function)
    if not all(getattr(function, "is_lowvram_patch", False) for function in functions):
        return True
    return is_patched(layer) and not _has_only_bypass_loras(layer)


def _has_only_bypass_loras(layer: Any) -> bool:
    forward = layer.forward
    while getattr(forward, "__module__", None) == "comfy.weight_adapter.bypass":
        if not type(forward.__self__.adapter).__module__.startswith("comfy.weight_adapter"):
            return False
        forward = forward.__self__.original_forward
    is_hooked = has_hooks(layer) or not vars(layer).keys().isdisjoint((CAST_FORWARD, "_call_impl"))
    return is_class_method(layer, "forward", forward) and not is_hooked
