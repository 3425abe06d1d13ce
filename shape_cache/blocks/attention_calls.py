"""Leaves a call of attention out of the graph, and makes it when the graph runs."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.opaque import ATTENTION, autocast_dtype, opaque

POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
Written = Sequence[tuple[int | str, str, Any]]  # each argument's place or keyword, its kind, and a value or an index

read = functools.lru_cache(maxsize=256)(ast.literal_eval)  # a site's target, as the function's name and `Written`


def left_out(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], shape: list[int] | None = None) -> Tensor:
    """In traced code. Without the result's `shape`, the arguments are as in `POSITIONAL`."""
    tensors: list[Tensor] = []
    written = ""
    for key, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, Tensor):
            written += f"({_literal(key)},'tensor',{len(tensors)}),"
            tensors.append(value)
        elif key == "transformer_options":
            written += f"({_literal(key)},'options',None),"
        elif isinstance(value, torch.dtype):
            written += f"({_literal(key)},'dtype','{value}'),"
        elif value is not None and not isinstance(value, (bool, int, float, str)):
            raise TypeError(f"attention was given a {key} that cannot be kept in a graph")
        else:
            written += f"({_literal(key)},'value',{_literal(value)}),"
    named = {**dict(zip(POSITIONAL, args)), **kwargs}  # noqa: B905 (most calls give the first few)
    query = tensors[0]
    dtype = autocast_dtype(query) or query.dtype
    return opaque(
        ATTENTION, f"'{name}',({written})", tensors, _result_shape(query, named) if shape is None else shape, dtype
    )


def _literal(value: Any) -> str:
    """Not by `!r`, which Dynamo 2.11 leaves out under Python 3.13."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = range(value).stop  # which makes a constant of a size
    return repr(value) if isinstance(value, str) else f"{value}"


def arguments_of(written: Written) -> Callable[[Any, list[Tensor]], tuple[list[Any], dict[str, Any]]]:
    """From the live options and the tensors. It empties their list, so that a backend can free each early."""
    values = {
        key: getattr(torch, value.removeprefix("torch.")) if kind == "dtype" else value for key, kind, value in written
    }
    positional = [value for key, value in values.items() if isinstance(key, int)]
    named = {key: value for key, value in values.items() if isinstance(key, str)}
    given: list[Any] = [(key, value) for key, kind, value in written if kind != "value" and kind != "dtype"]

    def arguments(options: Any, tensors: list[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = positional.copy(), named.copy()
        for key, index in given:
            (args if type(key) is int else kwargs)[key] = options if index is None else tensors[index]
        tensors.clear()
        return args, kwargs

    return arguments


def _result_shape(query: Tensor, arguments: dict[str, Any]) -> list[int]:
    if arguments.get("skip_reshape"):
        batch, heads, tokens, width = query.shape
    else:
        batch, tokens, features = query.shape
        heads = arguments["heads"]
        width = features // heads
    return [batch, heads, tokens, width] if arguments.get("skip_output_reshape") else [batch, tokens, heads * width]
