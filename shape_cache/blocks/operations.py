"""The operations that answer a running graph from the live block.

Each gives what the graph was promised, or raises. A host has quicker ones for the layers that it knows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler import Operation, Site
from ..compiler.opaque import ALIGNMENT, ATTENTION, WEIGHTS, watched_copy
from ..kernels.packed import Unpacker
from .call import Call
from .host import Layers
from .host.options import Attend, Visit
from .promises import OverwrittenInput, promised


def owners_for(sites: tuple[Site, ...], call: Call) -> list[Any]:
    return [None if site.kind == ATTENTION else call.twin.layers[site.target] for site in sites]


def operations_for(sites: tuple[Site, ...], call: Call, unpack: Unpacker | None) -> list[Operation]:
    """They serve any call that the same shortcut takes. Without `unpack`, each layer is called as eager calls it."""
    operations, layers = [], call.host.layers
    for site in sites:
        if site.kind == ATTENTION:
            operation = _attention(site, call.host.options.attention(site, call.block, call.options))
        elif site.kind == WEIGHTS:
            operation = _weights(site, layers.weights)
        else:
            operation = layers.operation(site, call.twin.layers[site.target], _live_layer(site, layers), unpack)
        operations.append(_under_autocast(operation, call.device.type, site.autocast) if site.autocast else operation)
    return operations


def _live_layer(site: Site, layers: Layers) -> Operation:
    is_patched = layers.is_patched

    def operation(layer: nn.Module, input: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not is_patched(layer):
            return promised(layer(input), site, shape, input.device)
        # A patch gets a copy and its result is copied: kernels overwrite both in place, and a patch may keep them.
        copy, is_written = watched_copy(input)
        result = layer(copy)
        if is_written():
            raise OverwrittenInput(f"a patch on {site.target} overwrites the layer's input", site, result, copy)
        del copy, is_written
        return promised(result.clone(), site, shape, input.device)

    return operation


def _attention(site: Site, attend: Attend) -> Operation:
    def operation(visit: Visit, tensors: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        device = tensors[0].device
        result = attend(visit, tensors)
        visit.attention_calls += 1
        return promised(result, site, shape, device)

    return operation


def _weights(site: Site, weights_of: Callable[[nn.Module, Site], list[Tensor]]) -> Operation:
    dtype, device, count = site.dtype, site.device, site.tensors

    def operation(layer: nn.Module, _: None, shape: tuple[int, ...]) -> list[Tensor]:
        weights = weights_of(layer, site)
        if len(weights) != count:
            raise TypeError(f"{site.target} has {len(weights)} weights, where the graph expects {count}")
        for weight in weights:
            if not (
                weight.dtype is dtype
                and weight.device == device
                and weight.shape == shape
                and weight.is_contiguous()
                and not weight.data_ptr() % ALIGNMENT
            ):
                return [promised(weight.to(device, dtype), site, shape, device) for weight in weights]
        return weights

    return operation


def _under_autocast(operation: Operation, device: str, dtype: torch.dtype) -> Operation:
    """A compiled graph runs with autocast off."""

    def casting(owner: Any, input: Any, shape: tuple[int, ...]) -> Any:
        with torch.autocast(device, dtype):
            return operation(owner, input, shape)

    return casting
