"""Has the kernel after a convolution add its bias. On a GPU torch does that in a pass of its own over the result."""

from __future__ import annotations

import operator
from typing import Any

import torch
from comfy import model_management, ops
from torch import Tensor, fx, nn
from torch.nn import functional

from ..shape_cache import layers, stock
from ..shape_cache.compiler import Operation, Site
from ..shape_cache.compiler.graph import value_of
from ..shape_cache.compiler.opaque import UNBIASED, kind_of
from ..shape_cache.serving import promised
from . import weights


def add_biases_in_graph(graph: fx.GraphModule) -> None:
    for node in list(graph.graph.nodes):
        arguments: list[Any] = list(node.args)
        if kind_of(node) != "layer" or arguments[5] or not _is_convolution(node):  # that argument is its autocast
            continue
        if any(kind_of(user) or user.op == "output" for user in node.users):  # there is no kernel after it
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
    known = weights.STOCK.Conv2d, nn.Conv2d
    is_direct = is_direct and stock.has_stock_methods(type(layer), weights.CONVOLUTION_METHODS, known)
    zeros: list[Tensor] = []

    def operation(layer: Any, input: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
        is_patched = weights.is_patched(layer) or "_conv_forward" in layer.__dict__
        is_patched = is_patched or functional.conv2d is not torch.conv2d  # a replacement must get the bias too
        if is_patched or not is_direct or model_management.interrupt_processing:
            result, bias = whole(layer, input, shape), None
        elif layer.comfy_cast_weights or layer.weight_function or layer.bias_function:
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


def _is_convolution(node: fx.Node) -> bool:
    *_, (_, cls) = (None, None), *node.meta.get("nn_module_stack", {}).values()
    return cls is layers.Conv2d and value_of(node).ndim == 4


def _biased(result: Tensor, bias: Tensor) -> Tensor:
    return result + bias[:, None, None]
