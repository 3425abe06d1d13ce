"""Has attention's queries stored token by token, which spares a copy of its result.

Torch's attention lays its result out like the query, and the next layer wants it token by token. Flux's norms store
the query head by head, and comfy-kitchen's rotation keeps that. The kernel of a norm can store either at one cost.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ...shape_cache.compiler.graph.inspection import value_of
from ...shape_cache.compiler.opaque import ATTENTION, kind_of


def store_queries_by_token(graph: fx.GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if kind_of(node) == ATTENTION and (rotation := _rotation_before(node)):
            query, key, *others = rotation.args
            with graph.graph.inserting_before(rotation):
                # The key too: the rotation is one kernel for both.
                both = [graph.graph.call_function(_by_token, (_parts(tensor),)) for tensor in (query, key)]
            rotation.args = (*both, *others)
    graph.recompile()


def _rotation_before(attention: fx.Node) -> fx.Node | None:
    """Only one whose results go nowhere else, since a view of them could depend on their strides."""
    arguments: Any = attention.args
    query = arguments[0][0]
    if query.target is not operator.getitem or not _has_heads(query):
        return None
    rotation: fx.Node = query.args[0]
    is_kitchens = str(rotation.target).removesuffix(".default") == "comfy_kitchen.apply_rope"
    is_private = all(set(result.users) <= {attention} for result in rotation.users)
    return rotation if is_kitchens and is_private and len(rotation.args) == 3 else None


def _parts(tensor: Any) -> list[fx.Node]:
    """The text's and the picture's, if it joins them. Inductor would finish the join, and then copy it."""
    if tensor.target is torch.cat and tensor.args and (*tensor.args[1:], *tensor.kwargs.values()) == (2,):
        return list(tensor.args[0]) if all(map(_has_heads, tensor.args[0])) else [tensor]
    return [tensor]


def _has_heads(tensor: fx.Node) -> bool:
    return bool(value_of(tensor).ndim == 4)


def _by_token(parts: list[Tensor]) -> Tensor:
    """From and to [batch, heads, tokens, width]."""
    return torch.cat([part.transpose(1, 2) for part in parts], 1).contiguous().transpose(1, 2)
