"""Torch functions written another way: to keep a size symbolic, or to run faster."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .versions import ORDERS_SYMBOLIC_STRIDES

strided_view = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]  # `as_strided`, with no dispatch
gelu_ = vars(torch._C._nn)["gelu_"]  # in place, which `functional` does not offer


class KeepSizesSymbolic(TorchFunctionMode):
    """For whole models and pieces, which may make position ids. It slows tracing, so blocks go without."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # under a mode, torch 2.9 cannot trace the method
            func = torch.unflatten
        return (_linspace if func is torch.linspace else func)(*args, **(kwargs or {}))


def rsqrt(input: Tensor) -> Any:
    """A norm's scale gets a buffer. Else a CPU kernel takes the root again for each element that it scales."""
    if not input.is_cpu or not input.is_floating_point():
        return NotImplemented
    if not ORDERS_SYMBOLIC_STRIDES and any(isinstance(stride, torch.SymInt) for stride in input.stride()):
        return NotImplemented
    from torch._inductor import inductor_prims

    scale = torch.ops.prims.rsqrt(input.to(torch.promote_types(input.dtype, torch.float32))).to(input.dtype)
    return inductor_prims.force_stride_order(scale, scale.stride())


def split(input: Tensor, size: Any, dim: int = 0) -> Any:
    """Inductor would make a constant of the size, which an unbacked batch cannot be."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if not isinstance(size, torch.SymInt) or not free_unbacked_symbols(size):
        return NotImplemented
    length = input.shape[dim]
    count = int((length + size - 1) // size)
    return [input.narrow(dim, at * size, size if at < count - 1 else length - at * size) for at in range(count)]


def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if isinstance(start, Tensor) or isinstance(end, Tensor) or not dtype.is_floating_point or "out" in options:
        return torch.linspace(start, end, steps, dtype=dtype, **options)
    positions = torch.arange(steps, dtype=torch.float64, **options)
    values: Tensor = start + positions * (end - start) / torch.sym_max(steps - 1, 1)
    return values.to(dtype)
