"""The layers of Forge and Forge Neo, whose weights they move, cast and patch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from shape_cache.blocks import stand_ins, stock
from shape_cache.blocks.host import Layers
from shape_cache.blocks.quick import Quick, quick_convolution, quick_linear, quick_weights
from shape_cache.compiler import Site
from shape_cache.compiler.modules import CALL_METHODS
from shape_cache.compiler.opaque import WEIGHTS

_ALTERED_WEIGHT = ("forge_online_loras", "weight_function", "bias_function", "scale_weight", "add")
_OPERATIONS = "backend.operations"
_FETCH = "get_weight_and_bias"


class ForgeLayers(Layers):
    manages_weights = True

    def manages(self, layer: nn.Module) -> bool:
        return type(layer).__module__.startswith(_OPERATIONS)

    def described(self, layer: Any) -> nn.Module:
        """A GGUF or 4-bit linear layer keeps its sizes only in its weight."""
        described: nn.Module = layer
        if type(layer).__name__ == "Linear" and "in_features" not in vars(layer):
            described = _sized_linear(*(getattr(layer.weight, "quant_state", None) or layer.weight).shape)
        return described

    def stand_in(self, layer: nn.Module) -> type[nn.Module]:
        kind = super().stand_in(layer)
        if kind not in stand_ins.FUSED or _has_altered_weight(layer) or not _has_stock_code(type(layer)):
            return kind
        return kind.__bases__[-1] if layer.weight is None else stand_ins.FUSED[kind]

    def code_of(self, layer: nn.Module) -> list[stock.Place]:
        if _is_plain_product(layer):
            return [*stock.places(type(layer), (*CALL_METHODS, "_conv_forward")), (sys.modules[_OPERATIONS], _FETCH)]
        is_skipped = stand_ins.layer_kind(layer) in stand_ins.FUSED
        return stock.places(type(layer), CALL_METHODS) if is_skipped else []

    def usual_functions(self) -> dict[str, Any]:
        attention = sys.modules.get("backend.attention")
        return {"attention_function": attention.attention_pytorch} if attention else {}

    def quick(self, site: Site, layer: nn.Module) -> Quick | None:
        """For layers whose weights are where they are used, as they are used."""
        if site.kind == WEIGHTS:
            found: Quick | None = quick_weights(site)
        elif _is_plain_product(layer) and _has_stock_code(type(layer)):
            found = quick_convolution(site, layer) if isinstance(layer, nn.Conv2d) else quick_linear(site)
        else:
            found = None
        return found and found._replace(takes=functools.partial(_is_taken, found.takes))

    def state_of(self, part: nn.Module) -> Callable[[Any], Hashable] | None:
        if _is_attention(part):
            return is_patched_attention
        return self._norm_state if self.manages(part) and stand_ins.layer_kind(part) in stand_ins.FUSED else None

    def _norm_state(self, layer: nn.Module) -> Hashable:
        return self.is_patched(layer), _has_altered_weight(layer), layer.weight is None

    def weights(self, layer: Any, site: Site) -> list[Tensor]:
        return [layer.weight, layer.bias] if site.tensors == 2 else [layer.weight]


def _is_taken(takes: Callable[[Any], Any], layer: Any) -> bool:
    return not (layer.parameters_manual_cast or _has_altered_weight(layer)) and takes(layer)


def _is_plain_product(layer: nn.Module) -> bool:
    """Each quantised layer has a class of its own."""
    operations = sys.modules[_OPERATIONS]
    plain = operations.ForgeOperations
    return type(layer) in (plain.Linear, plain.Conv2d) and stock.is_stock(operations, _FETCH)


def _has_altered_weight(layer: nn.Module) -> bool:
    return any(getattr(layer, name, None) not in (None, False, {}, []) for name in _ALTERED_WEIGHT)


def _has_stock_code(cls: type) -> bool:
    known = [base for base in cls.__mro__ if base.__module__.startswith((_OPERATIONS, "torch.nn."))]
    return stock.has_stock_methods(cls, (*CALL_METHODS, "_conv_forward"), known)


def _is_attention(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("backend.nn.unet", "CrossAttention")


def is_patched_attention(module: nn.Module) -> bool:
    """A patch on its class may read the block's place in the options, which a trace is not given."""
    return _is_attention(module) and not stock.is_stock(type(module), "forward")


@functools.lru_cache(maxsize=256)
def _sized_linear(out_features: int, in_features: int) -> nn.Module:
    described = nn.Module()
    vars(described).update(in_features=in_features, out_features=out_features)
    return described
