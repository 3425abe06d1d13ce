"""Leaves an activation to `comfy.ops.linear_input_act`, which folds it into an INT8 layer's own kernel.

It stands between two layers, so a graph could fuse it with nothing. INT8 and other weights thus share one bucket.
"""

from __future__ import annotations

from typing import Any

from comfy import ops
from torch import Tensor, fx
from torch.nn import functional

from ...shape_cache.blocks.promises import promised
from ...shape_cache.blocks.quick import Quick, quick_linear
from ...shape_cache.compiler import Inline, Operation, Site
from ...shape_cache.compiler.modules import unpatched_parameters
from ...shape_cache.compiler.opaque import kind_of
from ...shape_cache.compiler.rewrites import gelu_
from ..layers import weights

KINDS = ("gelu_tanh", "swiglu")  # ComfyUI's names, which are also the kinds of their sites


def keep_with_their_layers(graph: fx.GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if kind_of(node) != "layer" or not _is_inside(node):
            continue
        arguments: list[Any] = list(node.args)
        steps, input = [], arguments[0][0]
        while _is_inside(input):
            steps.append(input)
            input = input.all_input_nodes[0]
        kind = _kind(steps)
        # Another layer's result with no other use, which may therefore be overwritten.
        if kind and kind_of(input) == "layer" and len(input.users) == 1:
            node.args = ([input], kind, *arguments[2:])
            for step in reversed(list(graph.graph.nodes)):
                if _is_inside(step) and not step.users and not kind_of(step):
                    graph.graph.erase_node(step)
    graph.recompile()


def quick(site: Site) -> Quick | None:
    found = quick_linear(site._replace(input=f"rowwise_activation({site.input}, {site.kind!r})"))
    return found and found._replace(
        inline=Inline.of(*found.inline.lines, **dict(found.inline.names), rowwise_activation=_activated)
    )


def _activated(input: Tensor, kind: str) -> Any:
    return ops.INPUT_ACT_EAGER[kind](input) if kind == "swiglu" else gelu_(input, approximate="tanh")


def before(layer_operation: Operation, site: Site) -> Operation:
    def operation(layer: Any, input: Tensor, shape: tuple[int, ...]) -> Any:
        parameters = unpatched_parameters(layer)
        if isinstance(parameters.get("weight") if parameters else layer.weight, ops.QuantizedTensor):
            result = ops.linear_input_act(layer, input, site.kind)
            return promised(result.clone() if weights.is_patched(layer) else result, site, shape, input.device)
        return layer_operation(layer, _activated(input, site.kind), shape)

    return operation


def _is_inside(node: fx.Node) -> bool:
    return "in linear_input_act\n" in (node.stack_trace or "")


def _kind(steps: list[fx.Node]) -> str | None:
    """`steps` lead back from the layer's input, each by its first argument."""
    if [(step.target, step.kwargs) for step in steps] == [(functional.gelu, {"approximate": "tanh"})]:
        return "gelu_tanh"
    return "swiglu" if steps and all("in _swiglu_eager\n" in (step.stack_trace or "") for step in steps) else None
