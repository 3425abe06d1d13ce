"""Keeps ComfyUI's attention out of the graph.

While a block is traced, `stand_in` is its `optimized_attention_override`. It writes down the call;
when the graph runs, `caller` makes it for real, with the job's own options and so its own override.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules import attention
from torch import Tensor

from ...shape_cache.blocks.host.options import Attend, Visit
from ...shape_cache.compiler.opaque import ATTENTION, autocast_dtype, opaque

OVERRIDE = "optimized_attention_override"
POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
# The role comes first, so that a bucket outlives a change of ComfyUI's attention flags.
_FUNCTIONS = ("optimized_attention", "attention_pytorch", "attention_basic", "attention_sub_quad", "attention_split")


def stand_in(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    tensors: list[Tensor] = []
    written = ""
    for key, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, Tensor):
            written += f"({key!r},'tensor',{len(tensors)}),"
            tensors.append(value)
        elif key == "transformer_options":
            written += f"({key!r},'options',None),"
        elif isinstance(value, torch.dtype):
            written += f"({key!r},'dtype','{value}'),"
        elif value is not None and not isinstance(value, (bool, int, float, str)):
            raise TypeError(f"attention was given a {key} that cannot be kept in a graph")
        elif key != "_inside_attn_wrapper":
            written += f"({key!r},'value',{value!r}),"
    named = {**dict(zip(POSITIONAL, args)), **kwargs}  # noqa: B905 (most calls give the first few)
    query = tensors[0]
    dtype = autocast_dtype(query) or query.dtype
    return opaque(ATTENTION, f"'{_name_of(function)}',({written})", tensors, _result_shape(query, named), dtype)


def caller(target: str) -> Attend:
    """It takes the tensors out of their list, so that a backend can free each as soon as it is done with it."""
    name, written = read(target)
    values = {
        key: getattr(torch, value.removeprefix("torch.")) if kind == "dtype" else value for key, kind, value in written
    }
    positional = [value for key, value in values.items() if isinstance(key, int)]
    named = {key: value for key, value in values.items() if isinstance(key, str)}
    given = [(key, value) for key, kind, value in written if kind != "value" and kind != "dtype"]
    has_qkv = given[:3] == [(0, 0), (1, 1), (2, 2)]

    def call(visit: Visit, tensors: list[Tensor]) -> Tensor:
        function, args, kwargs, options = getattr(attention, name), positional.copy(), named.copy(), visit.options
        for key, index in given:
            (args if type(key) is int else kwargs)[key] = options if index is None else tensors[index]
        tensors.clear()
        if has_qkv and getattr(options.get(OVERRIDE, function), "container_function", None):
            args[:3] = map(attention.AttentionTensorContainer, args[:3])
        result: Tensor = function(*args, **kwargs)
        return result

    return call


read = functools.lru_cache(maxsize=256)(ast.literal_eval)


def _name_of(function: Callable[..., Tensor]) -> str:
    for name in _FUNCTIONS:
        if function is getattr(getattr(attention, name), "__wrapped__", None):
            return name
    raise TypeError("this attention function is not one of ComfyUI's own")


def _result_shape(query: Tensor, arguments: dict[str, Any]) -> list[int]:
    if arguments.get("skip_reshape"):
        batch, heads, tokens, width = query.shape
    else:
        batch, tokens, features = query.shape
        heads = arguments["heads"]
        width = features // heads
    return [batch, heads, tokens, width] if arguments.get("skip_output_reshape") else [batch, tokens, heads * width]
