"""Has the kernel after a convolution add its bias. On a GPU torch does that in a pass of its own over the result."""

from __future__ import annotations

import operator
from typing import Any

import torch
from comfy import model_management, ops
from torch import Tensor, fx, nn

from ...shape_cache.blocks import stand_ins, stock
from ...shape_cache.blocks.promises import promised
from ...shape_cache.blocks.quick import Quick, has_replaced_convolution, quick_convolution
from ...shape_cache.compiler import Operation, Site
from ...shape_cache.compiler.graph.inspection import value_of
from ...shape_cache.compiler.opaque import UNBIASED, kind_of
from ..layers import weights


def add_biases_in_graph(device: torch.device, graph: fx.GraphModule) -> None:
    for node in list(graph.graph.nodes):
        arguments: list[Any] = list(node.args)
        if kind_of(node) != "layer" or arguments[5] or not _is_convolution(node):  # that argument is its autocast
            continue
        if any(kind_of(user) or user.op == "output" for user in node.users):  # there is no kernel after it
            continue
        if device.type == "cpu" and value_of(node).dtype.itemsize < 4:  # there torch rounds only the sum
            continue
        with graph.graph.inserting_before(node):
            call = graph.graph.call_function
            both = call(torch.ops.shape_cache.unbiased.default, (arguments[0], UNBIASED, *arguments[2:]))
            whole = call(_biased, tuple(call(operator.getitem, (both, index)) for index in range(2)))
        node.replace_all_uses_with(whole)
        graph.graph.erase_node(node)
    graph.recompile()


def without_bias(site: Site, layer: nn.Module, whole: Operation, *, is_direct: bool) -> Operation:
    """`whole` gives the result with its bias, which for a patched layer is all that there is. Its bias is then zero."""
    is_direct = is_direct and _is_stock(layer)
    zeros: list[Tensor] = []

    def operation(layer: Any, input: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
        if (
            weights.is_patched(layer)
            or has_replaced_convolution(layer)
            or not is_direct
            or model_management.interrupt_processing
        ):
            result, bias = whole(layer, input, shape), None
        elif weights.is_cast(layer):
            with ops.CastBiasWeightContext(layer, input, offloadable=True) as (weight, bias):
                result = layer._conv_forward(input, weight, None)
                bias = bias.clone() if bias is not None and weights.is_lent(layer, input.device) else bias
        else:
            result, bias = layer._conv_forward(input, layer.weight, None), layer.bias
        if bias is None:
            zeros[:] = zeros or [input.new_zeros(shape[1])]
            bias = zeros[0]
        device = input.device
        return [promised(result, site, shape, device), promised(bias, site, shape[1:2], device)]

    return operation


def quick(site: Site, layer: nn.Module) -> Quick | None:
    return quick_convolution(site, layer) if _is_stock(layer) else None


def _is_stock(layer: nn.Module) -> bool:
    return stock.has_stock_methods(type(layer), weights.CONVOLUTION_METHODS, weights.STOCK.Conv2d.__mro__)


def _is_convolution(node: fx.Node) -> bool:
    classes = [cls for _, cls in node.meta.get("nn_module_stack", {}).values()]
    return classes[-1:] == [stand_ins.Conv2d] and value_of(node).ndim == 4


def _biased(result: Tensor, bias: Tensor) -> Tensor:
    return result + bias[:, None, None]
