"""Stands in for Inductor where a test is about what is built when: its program runs the traced graph itself.

Tracing, coverage, bindings and the store are the real ones. Its buckets serve only in the process that made them.
"""

import functools

from torch import fx

from .probe_pack.counting import other_builds

_SOURCE = """
import torch
from torch import device
from support.probe_pack.counting import other_builds
async_compile = None
steps = other_builds[{}]
def call(args):
    {}
"""


def builder(program_class):
    """What takes the place of `inductor.build`."""

    def build(graph, *_, **__):
        steps, lines = [], []
        for node in graph.graph.nodes:
            lines.append(_statement(graph, node, steps))
        other_builds.append(steps)
        return program_class.built(_SOURCE.format(len(other_builds) - 1, "\n    ".join(lines)), {})

    return build


class _Written(str):
    __repr__ = str.__str__


def _statement(graph, node, steps):
    """Calls of live code are written as Inductor writes them."""
    args = fx.map_arg(node.args, lambda other: _Written(f"v_{other.name}"))
    if node.op == "placeholder":
        return f"v_{node.name} = args[{graph.graph.find_nodes(op='placeholder').index(node)}]"
    if node.op == "output":
        return f"return {list(args[0])}"
    if str(node.target).startswith("shape_cache."):
        return f"v_{node.name} = torch.ops.{node.target}{args}"
    names = [other.name for other in node.all_input_nodes]
    given = fx.map_arg((node.args, node.kwargs), lambda other: _Written(names.index(other.name)))
    steps.append(functools.partial(_step, _function(graph, node), given))
    return f"v_{node.name} = steps[{len(steps) - 1}]({', '.join(f'v_{name}' for name in names)})"


def _function(graph, node):
    target = node.target
    if node.op == "get_attr":
        return functools.partial(lambda value: value, getattr(graph, target))
    return (
        (lambda first, *args, **kwargs: getattr(first, target)(*args, **kwargs)) if node.op == "call_method" else target
    )


def _step(function, given, *values):
    args, kwargs = fx.node.map_aggregate(given, lambda item: values[int(item)] if type(item) is _Written else item)
    return function(*args, **kwargs)
