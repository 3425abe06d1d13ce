"""ComfyUI-GGUF's linear layers, with their weights unpacked by a bucket and their LoRAs added in one product each."""

from __future__ import annotations

import functools
import sys
from typing import Any

import comfy.lora
import torch
from comfy import model_management
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor, nn
from torch.nn import functional

from ...shape_cache.blocks import stock
from ...shape_cache.blocks.promises import promised
from ...shape_cache.compiler import Operation, Site
from ...shape_cache.compiler.modules import unpatched_parameters
from ...shape_cache.kernels.gguf import FORMATS
from ...shape_cache.kernels.packed import Packed, Unpacker

_METHODS = frozenset(
    {"forward_comfy_cast_weights", "forward_ggml_cast_weights", "is_ggml_quantized", "cast_bias_weight", "get_weight"}
)


def own_classes(cls: type) -> list[type]:
    """Those among a layer's that are the pack's."""
    return [base for base in cls.__mro__ if base.__qualname__.startswith(("GGMLLayer", "GGMLOps."))]


def is_quantised(layer: Any) -> bool:
    return hasattr(type(layer), "is_ggml_quantized") and bool(layer.is_ggml_quantized())


def code_of(layer: nn.Module) -> list[stock.Place]:
    if not (isinstance(layer, nn.Linear) and own_classes(type(layer))):
        return []
    pack, unpacking = _modules(type(layer))
    return [*stock.places(type(layer), sorted(_METHODS)), (pack, "dequantize_tensor"), *_functions(unpacking)]


def operation_for(
    site: Site, layer: nn.Module, usual: Operation, unpack: Unpacker, stock_classes: list[type]
) -> Operation:
    """`usual` is for a layer that is patched, or whose weight is of another type."""
    cls = type(layer)
    if not (isinstance(layer, nn.Linear) and own_classes(cls)):
        return usual
    pack, unpacking = _modules(cls)
    if not (
        stock.has_stock_methods(cls, _METHODS, [*own_classes(cls), *stock_classes])
        and all(stock.is_stock(*place) for place in _functions(unpacking))
        and pack.dequantize_tensor is unpacking.dequantize_tensor
    ):
        return usual

    def operation(layer: Any, input: Tensor, shape: tuple[int, ...]) -> Any:
        parameters, device, dtype = unpatched_parameters(layer), input.device, input.dtype
        if (
            parameters is None
            or not layer.__dict__.keys().isdisjoint(_METHODS)
            or model_management.interrupt_processing
        ):
            return usual(layer, input, shape)
        given: Any = parameters.get("weight")
        kind = getattr(given, "tensor_type", None)
        function, name = unpacking.dequantize_functions.get(kind), getattr(kind, "name", None)
        if name not in FORMATS or getattr(function, "__globals__", None) is not vars(unpacking):
            return usual(layer, input, shape)
        patches = [patch for listed, _ in given.patches for patch in listed]
        is_plain = layer.patch_dtype is None and all(_is_plain_lora(patch, given.tensor_shape) for patch in patches)
        working = dtype if layer.dequant_dtype == "target" else layer.dequant_dtype or torch.float16
        packed = Packed(name, given.as_subclass(Tensor).to(device), given.tensor_shape, working, dtype)
        loras = functools.partial(_add_loras, patches) if patches and is_plain else None

        def by_host() -> Any:
            if is_plain:
                return layer.cast_bias_weight(input)[0]
            return pack.dequantize_tensor(given.to(device), dtype, layer.dequant_dtype)

        weight = unpack(packed, by_host, function, loras)
        del packed
        if weight is None:
            return usual(layer, input, shape)
        weight = weight.as_subclass(Tensor)
        if patches and not is_plain:
            precision = dtype if layer.patch_dtype == "target" else layer.patch_dtype or torch.float32
            moved = pack.move_patch_to_device(patches, device)
            weight = comfy.lora.calculate_weight(moved, weight, given.patches[-1][1], precision).to(dtype)
        result = functional.linear(input, weight, _bias(layer, parameters.get("bias"), input))
        return promised(result, site, shape, device)

    return operation


def _modules(cls: type) -> tuple[Any, Any]:
    home = own_classes(cls)[-1].__module__
    return sys.modules[home], sys.modules[f"{home.rpartition('.')[0]}.dequant"]


def _functions(unpacking: Any) -> list[stock.Place]:
    loras = (comfy.lora, "calculate_weight"), (LoRAAdapter, "calculate_weight")
    return [(unpacking, "dequantize_tensor"), (unpacking, "dequantize"), *loras]


def _is_plain_lora(patch: Any, shape: torch.Size) -> bool:
    _, adapter, model_strength, part, function = patch
    if type(adapter) is not LoRAAdapter or model_strength != 1 or function or (part and part[0]):
        return False
    up, down, _, *extras = adapter.weights
    rows = part[2] if part else shape[0]
    return all(extra is None for extra in extras) and up.shape == (rows, len(down)) and down.shape[1:] == shape[1:]


def _add_loras(patches: list[Any], weight: Tensor) -> None:
    """One kernel reads and writes the weight, where ComfyUI makes the whole difference, scales, casts and adds it."""
    for strength, adapter, _, part, _ in patches:
        up, down, alpha, *_ = adapter.weights
        factors = (factor.to(weight.device, non_blocking=True).to(weight.dtype) for factor in (up, down))
        scale = strength * (1.0 if alpha is None else alpha / len(down))
        (weight.narrow(*part) if part else weight).addmm_(*factors, alpha=scale)


def _bias(layer: Any, bias: Any, input: Tensor) -> Tensor | None:
    if bias is None:
        return None
    if getattr(bias, "patches", None) or getattr(bias, "tensor_type", None) not in layer.torch_compatible_tensor_types:
        bias = layer.get_weight(bias.to(input.device), input.dtype)
    plain: Tensor = bias.as_subclass(Tensor).to(input.device, input.dtype)
    return plain
