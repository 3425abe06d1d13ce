"""The same call with something changed. Each has the same graph as its original."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ..buckets.coverage import Shapes
from .call import Call
from .twin import unpatched_copy


def unpatched(call: Call) -> Call:
    """Without the patches that run inside opaque operations."""
    if not call.host.layers.manages_weights:
        return call
    block = unpatched_copy(call.block, call.forward, call.host.layers)
    args, kwargs, _ = call.replaced(lambda _, tensor: tensor, {}, call.host.options.unpatched(call.block, call.options))
    return Call(call.host, block, block.forward, args, kwargs, may_fuse=call.twin.fused_norms)


def with_tensors(call: Call, replace: Callable[[str, Tensor], Tensor], sizes: dict[str, int] | None = None) -> Call:
    """On other tensors, and on other integers if `sizes` has them."""
    args, kwargs, _ = call.replaced(replace, sizes or {}, call.options)
    return Call(call.host, call.block, call.forward, args, kwargs, may_fuse=call.twin.fused_norms)


def resized(call: Call, example: Shapes) -> Call:
    """At the sizes of `example`, with no data. It is for tracing only."""
    if example.sizes == call.shapes.sizes:
        return call
    return with_tensors(call, lambda name, tensor: tensor.new_empty(example.shape(name)), example.sizes)
