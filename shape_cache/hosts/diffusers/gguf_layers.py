"""diffusers' GGUF layers, with their weights unpacked by a bucket."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...blocks import stock
from ...blocks.promises import promised
from ...compiler import Operation, Site
from ...compiler.modules import CALL_METHODS, shallow_copy, unpatched_parameters, with_child
from ...kernels.gguf import FORMATS
from ...kernels.packed import Packed, Unpacker

_METHODS = (*CALL_METHODS, "forward_native")


def is_gguf(layer: nn.Module) -> bool:
    return type(layer).__name__ == "GGUFLinear" and type(layer).__module__.startswith("diffusers.")


def code_of(layer: nn.Module) -> list[stock.Place]:
    cls = type(layer)
    return [*stock.places(cls, _METHODS), (sys.modules[cls.__module__], "dequantize_gguf_tensor")]


def operation_for(site: Site, base: nn.Module, live: Operation, unpack: Unpacker) -> Operation:
    """`base` is the layer, or the one inside PEFT's."""
    cls = type(base)
    home: Any = sys.modules[cls.__module__]
    if not (
        stock.has_stock_methods(cls, _METHODS, [cls, nn.Linear]) and stock.is_stock(home, "dequantize_gguf_tensor")
    ):
        return live

    def forward(layer: Any, input: Tensor) -> Any:
        given, dtype = layer.weight, layer.compute_dtype
        kind = getattr(given, "quant_type", None)
        function, name = home.dequantize_functions.get(kind), getattr(kind, "name", None)
        has_own_kernels = home.ops is not None and input.is_cuda
        if name not in FORMATS or has_own_kernels or getattr(function, "__globals__", None) is not vars(home):
            return layer(input)
        packed = Packed(name, given.as_tensor(), given.quant_shape, torch.float16, dtype)
        weight = unpack(packed, lambda: home.dequantize_gguf_tensor(given).to(dtype), function)
        if weight is None:
            return layer(input)
        return functional.linear(input, weight, None if layer.bias is None else layer.bias.to(dtype))

    def operation(layer: Any, input: Tensor, shape: tuple[int, ...]) -> Any:
        inner = layer if type(layer) is cls else layer.base_layer
        if type(inner) is not cls or "forward_native" in vars(inner):
            return live(layer, input, shape)
        if unpatched_parameters(inner) is None or unpatched_parameters(layer) is None:
            return live(layer, input, shape)
        if inner is layer:
            return promised(forward(layer, input), site, shape, input.device)
        quick = shallow_copy(inner)  # PEFT's own code adds its LoRAs to what this gives
        vars(quick)["forward"] = lambda x: forward(inner, x)
        return live(with_child(layer, "base_layer", quick), input, shape)

    return operation
