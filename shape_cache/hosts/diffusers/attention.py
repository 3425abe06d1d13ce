"""Where torch's attention function has been replaced, as SD.Next does for Sage or Flash, a graph calls it live.

A worker has no such replacement, and most of them cannot be traced.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor
from torch.nn import functional

from ...blocks.attention_calls import arguments_of, left_out, read
from ...blocks.host import Process
from ...blocks.host.options import Attend, Visit
from ...compiler import Substitute

_NAME = "scaled_dot_product_attention"


@dataclass(eq=False)
class DiffusersProcess(Process):
    was_replaced: bool = False  # in the process that has sent this to a worker

    def substitute(self, module: str, name: str, value: Any) -> Substitute | None:
        is_attention = (module, name) == (functional.__name__, _NAME)
        return Substitute(stand_in, calls_live=True) if is_attention and self._is_replaced() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return DiffusersProcess, (self._is_replaced(),)

    def _is_replaced(self) -> bool:
        return self.was_replaced or type(getattr(functional, _NAME)) is not BuiltinFunctionType


def stand_in(module: str, name: str, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The result is promised token by token, as attention's kernels write it."""
    shape = [*query.shape[:-3], query.shape[-2], query.shape[-3], value.shape[-1]]
    return left_out(name, (query, key, value, *args), kwargs, shape).transpose(-3, -2)


def caller(target: str) -> Attend:
    arguments = arguments_of(read(target)[1])

    def call(visit: Visit, tensors: list[Tensor]) -> Tensor:
        args, kwargs = arguments(None, tensors)
        return functional.scaled_dot_product_attention(*args, **kwargs).transpose(-3, -2)

    return call
