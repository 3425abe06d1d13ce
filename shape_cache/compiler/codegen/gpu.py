"""Inductor's settings for a graph that becomes Triton kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ...buckets.coverage import MAX_32_BIT_INDEX

# Inductor may pad a buffer's rows, by less than this leaves.
_FITS_WELL = MAX_32_BIT_INDEX * 7 // 8


def gpu_settings(lowered: fx.GraphModule) -> dict[str, Any]:
    """For the graph after its decompositions, when every buffer that a kernel can index is the value of a node."""
    # A name that lists the kernel's operations can overrun Windows' limit on paths.
    settings = {"triton.descriptive_names": False}
    values = tree_leaves([node.meta.get("val") for node in lowered.graph.nodes])
    if _needs_telling_that_32_bits_do([value for value in values if isinstance(value, Tensor)]):
        settings["assume_32bit_indexing"] = True
    return settings


def _needs_telling_that_32_bits_do(tensors: list[Tensor]) -> bool:
    """Inductor judges a backed size by the traced call, but gives an unbacked one 64 bits, which a GPU emulates.

    Once told, it records a limit for each buffer, and `Assumptions` puts those in the coverage. A call beyond them is
    a miss, and does not fit well here, so its own bucket has 64 bits.
    """
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if all(tensor.is_cpu for tensor in tensors) or not free_unbacked_symbols(tensors):
        return False
    return all(_fits_well(size) for tensor in tensors for size in (tensor.numel(), _reach(tensor)))


def _reach(tensor: Tensor) -> Any:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)


def _fits_well(size: int | torch.SymInt) -> bool:
    """At the traced call. A size that depends on a tensor's values has no hint, and no coverage could limit it."""
    if isinstance(size, int):
        return size <= _FITS_WELL
    shapes = size.node.shape_env
    hints = {**getattr(shapes, "backed_var_to_val", {}), **getattr(shapes, "var_to_hint_override", {})}
    traced = size.node.expr.subs(hints)
    return bool(traced.is_Integer and traced <= _FITS_WELL)
