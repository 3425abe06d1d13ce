"""Keeps ComfyUI's attention out of the graph.

While a block is traced, `stand_in` is its `optimized_attention_override`. It writes down the call;
when the graph runs, `caller` makes it for real, with the job's own options and so its own override.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy.ldm.modules import attention
from torch import Tensor

from ...shape_cache.blocks.attention_calls import arguments_of, left_out, read
from ...shape_cache.blocks.host.options import Attend, Visit

OVERRIDE = "optimized_attention_override"
# The role comes first, so that a bucket outlives a change of ComfyUI's attention flags.
_FUNCTIONS = ("optimized_attention", "attention_pytorch", "attention_basic", "attention_sub_quad", "attention_split")


def stand_in(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    kwargs.pop("_inside_attn_wrapper", None)
    return left_out(_name_of(function), args, kwargs)


def caller(target: str) -> Attend:
    name, written = read(target)
    arguments = arguments_of(written)
    has_qkv = written[:3] == tuple((index, "tensor", index) for index in range(3))

    def call(visit: Visit, tensors: list[Tensor]) -> Tensor:
        function, (args, kwargs) = getattr(attention, name), arguments(visit.options, tensors)
        if has_qkv and getattr(visit.options.get(OVERRIDE, function), "container_function", None):
            args[:3] = map(attention.AttentionTensorContainer, args[:3])
        result: Tensor = function(*args, **kwargs)
        return result

    return call


def _name_of(function: Callable[..., Tensor]) -> str:
    for name in _FUNCTIONS:
        if function is getattr(getattr(attention, name), "__wrapped__", None):
            return name
    raise TypeError("this attention function is not one of ComfyUI's own")
