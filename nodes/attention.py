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
from comfy import ops
from comfy.ldm.modules import attention
from torch import Tensor

from ..shape_cache import stock
from ..shape_cache.compiler.opaque import ATTENTION, autocast_dtype, opaque
from ..shape_cache.compiler.rewrites import joined_heads, split_heads
from ..shape_cache.serving import Visit

OVERRIDE = "optimized_attention_override"
_POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_UNREAD = {"attn_precision", "transformer_options", "low_precision_attention"}  # by PyTorch attention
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
    return opaque(ATTENTION, f"'{_name_of(function)}',({written})", tensors, _result_shape(query, named), dtype)


def caller(target: str) -> Callable[[Visit, list[Tensor]], Tensor]:
    """It takes the tensors out of their list, so that a backend can free each as soon as it is done with it."""
    name, written = _read(target)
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


def code_of_calls() -> list[stock.Place]:
    names = ("optimized_attention", "attention_pytorch", "_reshape_qkv_to_heads")
    return [(attention, name) for name in names if hasattr(attention, name)]


def direct(target: str, options: dict[str, Any]) -> Callable[[Visit, list[Tensor]], Tensor] | None:
    """ComfyUI's PyTorch attention with no mask and no override, which is all but a change of shape around one call."""
    name, written = _read(target)
    given = {_POSITIONAL[key] if isinstance(key, int) else key: (kind, value) for key, kind, value in written}
    tensors = [given.pop(key, None) for key in ("q", "k", "v")]
    heads, has_heads, keeps_heads = (given.pop(key, (None, None))[1] for key in ("heads", *_POSITIONAL[-2:]))
    is_plain = given.pop("mask", ("value", None)) == ("value", None) and given.keys() <= _UNREAD
    if OVERRIDE in options or not is_plain or tensors != [("tensor", index) for index in range(3)]:
        return None
    if not _is_stock_pytorch(getattr(attention, name)):
        return None
    usual = caller(target)

    def call(visit: Visit, tensors: list[Tensor]) -> Tensor:
        q, k, v = tensors
        shape = q.shape
        if shape[0] > attention.SDP_BATCH_LIMIT:
            return usual(visit, tensors)
        if not has_heads:
            sizes = shape[0], heads, shape[2] // heads
            q, k, v = split_heads(q, *sizes), split_heads(k, *sizes), split_heads(v, *sizes)
        result: Tensor = ops.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False)
        del q, k, v
        tensors.clear()
        return result if keeps_heads else joined_heads(result)

    return call


def _is_stock_pytorch(function: Any) -> bool:
    inner = getattr(function, "__wrapped__", None)
    helper = getattr(attention, "_reshape_qkv_to_heads", inner)
    return (
        all(getattr(item, "__globals__", None) is vars(attention) for item in (function, inner, helper))
        and getattr(inner, "__name__", None) == "attention_pytorch"
        and getattr(function, "container_function", None) is None
    )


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
