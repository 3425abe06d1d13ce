"""Keeps ComfyUI's attention out of the graph.

While a block is traced, `stand_in` is its `optimized_attention_override`. It writes down the call;
when the graph runs, `call` makes it for real, with the job's own options and so its own override.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules import attention
from torch import Tensor

from ..shape_cache.compiler.opaque import autocast_dtype, opaque

OVERRIDE = "optimized_attention_override"
_POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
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
    named = {**dict(zip(_POSITIONAL, args)), **kwargs}  # noqa: B905 (most calls give the first few)
    query = tensors[0]
    dtype = autocast_dtype(query) or query.dtype
    return opaque("attention", f"'{_name_of(function)}',({written})", tensors, _result_shape(query, named), dtype)


def call(target: str, tensors: list[Tensor], options: dict[str, Any]) -> Tensor:
    if OVERRIDE in options:  # it may keep its tensors, and the graph reuses their buffers
        return _call(target, [tensor.clone() for tensor in tensors], options).clone()
    return _call(target, tensors, options)


def _call(target: str, tensors: list[Tensor], options: dict[str, Any]) -> Tensor:
    name, written = _read(target)
    arguments = {}
    for key, kind, value in written:
        if kind == "tensor":
            value = tensors[value]
        elif kind == "dtype":
            value = getattr(torch, value.removeprefix("torch."))
        arguments[key] = options if kind == "options" else value
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    result: Tensor = getattr(attention, name)(*args, **{k: v for k, v in arguments.items() if isinstance(k, str)})
    return result


_read = functools.lru_cache(maxsize=256)(ast.literal_eval)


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
