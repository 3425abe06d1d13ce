"""Answers the opaque operations of a running graph from the live block."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .call import Call
from .compiler import watching_writes


def serve(call: Call, kind: str, target: str, tensors: list[Tensor]) -> Tensor:
    if kind == "weights":
        return call.host.weights(call.twin.layers[target], tensors[0])
    if kind != "layer":
        return call.host.call_opaque(call, target, tensors)
    layer: Callable[..., Tensor] = call.twin.layers[target]
    if target not in call.twin.patched:
        return layer(*tensors)
    # A patch gets a copy and its result is copied: the graph reuses buffers, and a patch may keep them.
    with watching_writes(tensors[0], f"a patch on {target} overwrites the layer's input") as copy:
        return layer(copy).clone()
