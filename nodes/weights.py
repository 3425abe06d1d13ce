"""ComfyUI's layers, whose weights it moves, casts, pages in and patches, and which a graph therefore never holds."""

from __future__ import annotations

import functools
from typing import Any

import torch
from comfy import ops
from torch import Tensor, nn

from ..shape_cache import layers

_STOCK = ops.disable_weight_init
_PAGED_LORAS = ("weight_lowvram_function", "bias_lowvram_function")
_CAST_FORWARD = "forward_comfy_cast_weights"


def stand_in(layer: nn.Module) -> type[nn.Module]:
    kind, cls = layers.layer_kind(layer), type(layer)
    if kind in (layers.Linear, layers.StandIn):  # every quantised linear layer has a forward of its own
        return kind
    stock = getattr(_STOCK, kind.__name__)
    if cls.forward is not stock.forward:  # a causal convolution, say, whose result has another shape
        return layers.StandIn
    if kind in (layers.LayerNorm, layers.RMSNorm) and layer.weight is None:
        plain: type[nn.Module] = getattr(nn, kind.__name__)
        return plain
    if kind in layers.FUSED and getattr(cls, _CAST_FORWARD) is getattr(stock, _CAST_FORWARD):
        return layers.FUSED[kind]
    return kind


def cast(layer: nn.Module, like: Tensor) -> Tensor:
    weight, bias, stream = ops.cast_bias_weight(layer, like, offloadable=True)
    try:
        return torch.stack([weight] if bias is None else [weight, bias])
    finally:
        ops.uncast_bias_weight(layer, weight, bias, stream)


def disguise(stand_in: Any, device: torch.device) -> None:
    """Lumina and others pass a norm to `cast_bias_weight`, and its weight to a fused kernel.

    That function moves the weight, casts it, and hands it to the layer's weight functions. Here it moves and casts
    an empty tensor, and the only weight function is the one that fetches the live weight.
    """
    if isinstance(stand_in, (layers.RMSNorm, layers.LayerNorm)) and stand_in.elementwise_affine:
        state = vars(stand_in)
        state.pop("_v", None)  # dynamic VRAM's handle, which would lead the trace into the paging code
        state.update(_placeholders(stand_in.live_path, stand_in.normalized_shape, stand_in.bias is not None, device))


@functools.lru_cache(maxsize=1024)
def _placeholders(path: str, shape: tuple[int, ...], has_bias: bool, device: torch.device) -> dict[str, Any]:
    names = ["weight", "bias"][: 1 + has_bias]
    state: dict[str, Any] = {}
    for row, name in enumerate(names):
        state[name] = placeholder = _Placeholder(path, [len(names), *shape], row, device)
        state[f"{name}_function"] = [placeholder]
    return {"bias_function": [], **state}


class _Placeholder:
    """Both the weight and its function. It is no tensor, so code that reads a weight itself fails to trace."""

    def __init__(self, path: str, stack: list[int], row: int, device: torch.device) -> None:
        self.path, self.stack, self.row, self.device = path, stack, row, device

    def to(self, *, dtype: None, copy: bool) -> Tensor:
        if dtype is not None or not copy:
            raise TypeError(f"the weight of {self.path} is read directly")
        return torch.empty(0, device=self.device)

    def __call__(self, like: Tensor) -> Tensor:
        return layers.fetch_weights(self.path, self.stack, like)[self.row]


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
    return {**kept, **dict.fromkeys(_PAGED_LORAS)} if is_patched_in_place(layer) else kept


def is_patched_in_place(layer: nn.Module) -> bool:
    """A prefetched layer that found no room in VRAM adds its LoRA to one buffer, again in each call."""
    prefetch = getattr(layer, "_prefetch", None)
    return (
        prefetch is not None
        and prefetch["signature"] is None
        and any(getattr(layer, name, None) for name in _PAGED_LORAS)
    )
