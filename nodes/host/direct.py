"""Quick ways through ComfyUI's own layers. Each does what the layer's `forward` would, without the calls around it."""

from __future__ import annotations

from typing import Any

from comfy import model_management, ops
from torch import Tensor, nn

from ...shape_cache.blocks import stand_ins, stock
from ...shape_cache.blocks.promises import promised
from ...shape_cache.blocks.quick import PLAIN_TENSORS, Quick, checked_linear, quick_linear, quick_weights
from ...shape_cache.compiler import Operation, Site
from ...shape_cache.compiler.modules import CALL_METHODS, unpatched_parameters
from ...shape_cache.compiler.opaque import WEIGHTS
from ...shape_cache.kernels.packed import Unpacker
from ..kernels import activations, convolutions
from ..layers import gguf_layers, weights
from ..layers.weights import CAST_FORWARD, STOCK


def _stock_classes(layer: nn.Module) -> list[type] | None:
    """ComfyUI's and torch's, if a call of this linear layer or convolution runs nothing but their code."""
    kind = stand_ins.layer_kind(layer).__name__
    if kind not in ("Linear", "Conv2d") or not stock.is_stock(ops, "run_every_op"):
        return None
    known = [getattr(STOCK, kind), getattr(nn, kind)]
    return known if stock.has_stock_methods(type(layer), CALL_METHODS, known) else None


def quick(site: Site, layer: Any) -> Quick | None:
    """For layers whose weights are where they are used, as they are used."""
    if site.kind == WEIGHTS:
        found: Quick | None = quick_weights(site)
    elif not _stock_classes(layer):
        found = None
    elif isinstance(layer, nn.Conv2d):
        found = convolutions.quick(site, layer)
    else:
        found = activations.quick(site) if site.kind in activations.KINDS else quick_linear(site)
    if found is None:
        return None
    takes = found.takes
    return found._replace(
        takes=lambda layer: not (weights.is_cast(layer) or weights.is_patched(layer)) and takes(layer)
    )


def operation_for(site: Site, layer: nn.Module, live: Operation, unpack: Unpacker) -> Operation:
    known = _stock_classes(layer)
    if site.autocast or not known:
        return live
    is_linear = nn.Linear in known

    def operation(layer: Any, input: Tensor, shape: tuple[int, ...]) -> Tensor:
        parameters = unpatched_parameters(layer)
        if parameters is None or CAST_FORWARD in layer.__dict__ or model_management.interrupt_processing:
            result: Tensor = live(layer, input, shape)
            return result
        if weights.is_cast(layer):
            return promised(type(layer).forward_comfy_cast_weights(layer, input), site, shape, input.device)
        weight: Any = parameters.get("weight")
        if type(weight) not in PLAIN_TENSORS or "bias" not in parameters:
            result = live(layer, input, shape)
        elif not is_linear:
            result = promised(layer._conv_forward(input, weight, parameters["bias"]), site, shape, input.device)
        else:
            result = checked_linear(site, parameters, input, shape)
        return result

    return gguf_layers.operation_for(site, layer, operation, unpack, known)
