"""Takes the numbers that scale and shift a graph's tensors out of it, so that another strength needs no other build.

Dynamo still treats each as a constant, and guards wherever it came from. So a new value costs a trace, whose graph has
the same digest, and whose binding keeps the values. The program reads them from one more input.
"""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from ...buckets.coverage import Shapes
from .inspection import placeholders, value_of

_OPERATIONS = {
    **dict.fromkeys(("mul", "multiply", "imul", "mul_"), operator.mul),
    **dict.fromkeys(("add", "iadd", "add_"), operator.add),
    **dict.fromkeys(("sub", "subtract", "isub", "sub_"), operator.sub),
    **dict.fromkeys(("div", "divide", "truediv", "itruediv", "div_"), operator.truediv),
    **dict.fromkeys(("lerp", "lerp_"), torch.lerp),
}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # those that torch computes in float32
_FLOAT = re.compile(r"-?\d+[.e][-+e\d]+")
_SCORES = ("matmul", "bmm", "einsum")  # Inductor knows attention that is written out by its constant scale


@dataclass
class Numbers:
    places: dict[fx.Node, int] = field(default_factory=dict)  # which of its arguments is the number

    @classmethod
    def of(cls, graph: fx.GraphModule, device: torch.device) -> Numbers:
        found = ((node, _place(node, device)) for node in graph.graph.nodes if _name(node) in _OPERATIONS)
        return cls({node: place for node, place in found if place is not None})

    @property
    def values(self) -> list[float]:
        return [float(list[Any](node.args)[place]) for node, place in self.places.items()]

    def without_settings(self, shapes: Shapes) -> Shapes:
        """Less the arguments that may be among these numbers. Only a trace can tell what another value does."""
        values = {name: text for name, text in shapes.values.items() if not _FLOAT.fullmatch(text)}
        return replace(shapes, values=values) if self.places else shapes

    @contextlib.contextmanager
    def as_input(self, graph: fx.GraphModule, device: torch.device) -> Iterator[list[Tensor]]:
        """Rewrites the graph for a build. Gives the example of its new, last input, if it has one."""
        if not self.places:
            yield []
            return
        with cast(Any, torch._guards.TracingContext.get()).fake_mode:
            example = torch.empty(len(self.places), dtype=torch.float32, device=device)
        with graph.graph.inserting_after(placeholders(graph)[-1]):
            numbers = graph.graph.placeholder("numbers")
        numbers.meta["example_value"] = example
        vars(numbers)["_dynamo_source"] = torch._dynamo.source.ConstantSource("numbers")
        for index, (node, place) in enumerate(self.places.items()):
            name, arguments = _name(node), list(node.args)
            with graph.graph.inserting_before(node):
                arguments[place] = graph.graph.call_function(operator.getitem, (numbers, index))
            node.op, node.target, node.args = "call_function", _computed, (name, value_of(node).dtype, *arguments)
        graph.recompile()
        try:
            yield [example]
        finally:  # Dynamo goes on to read the inputs, and knows no source for this one
            for user in list(numbers.users):
                user.args = ()
            graph.graph.erase_node(numbers)


def numbers_tensor(values: Sequence[float], device: torch.device) -> Tensor | None:
    return torch.tensor(values, dtype=torch.float32, device=device) if values else None


def _computed(name: str, dtype: torch.dtype, *tensors: Tensor) -> Any:
    """As with a Python number, which is not rounded to the tensor's dtype."""
    operation: Any = _OPERATIONS[name]
    result = operation(*(tensor.float() for tensor in tensors)).to(dtype)
    return tensors[0].copy_(result) if name.startswith("i") or name.endswith("_") else result


def _name(node: Any) -> str:
    if getattr(node, "op", None) == "call_method":
        return str(node.target)
    is_known = getattr(node, "op", None) == "call_function" and node.target.__module__ in ("_operator", "torch")
    return str(node.target.__name__) if is_known else ""


def _place(node: fx.Node, device: torch.device) -> int | None:
    operation, others = _OPERATIONS[_name(node)], [item for item in node.args if isinstance(item, fx.Node)]
    # An integer that is added, as in `1 + scale`, is hardly a setting.
    kinds = (float,) if operation in (operator.add, operator.sub) else (float, int)
    places = [place for place, item in enumerate(node.args) if type(item) in kinds]
    if node.kwargs or len(places) != 1 or not len(others) + 1 == len(node.args) == 2 + (operation is torch.lerp):
        return None
    for value in map(value_of, (node, *others)):
        if not (isinstance(value, Tensor) and value.ndim and value.dtype in _DTYPES and value.device == device):
            return None
    return None if _name(others[0]) in _SCORES else places[0]
