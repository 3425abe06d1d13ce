"""What a graph changes besides its result.

A built graph overwrites an argument only in its last kernels, so a call that fails half-way can be run again. It
returns each such argument last, or else its new value, which is then copied in.
"""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from ...errors import Miss
from ..frame import Frame
from .inspection import input_name, placeholders, readable, refusal, value_of


@dataclass(frozen=True)
class Overwrites:
    inputs: dict[int, str]  # the graph's inputs that the block overwrites, with their leaf names
    returned: dict[int, int]  # the outputs that are one of those inputs

    @classmethod
    def of(cls, graph: fx.GraphModule, frame: Frame) -> Overwrites:
        nodes = placeholders(graph)
        inputs = {}
        for index, node in enumerate(nodes):
            if isinstance(value_of(node), Tensor) and value_of(node)._version:
                name = input_name(node, frame) or node.name
                if name not in frame.tensors:
                    raise Miss(f"it changes {readable(name)} when it runs")
                inputs[index] = name
        outputs = [value_of(node) for node in _output(graph).args[0]]
        returned = {
            out: index for out, value in enumerate(outputs) for index in inputs if value is value_of(nodes[index])
        }
        return cls(inputs, returned)

    def defer(self, graph: fx.GraphModule) -> None:
        """Rewrites the graph to work on copies of those inputs, and to return the copies last."""
        nodes, output = placeholders(graph), _output(graph)
        copies = []
        for index in self.inputs:
            users = list(nodes[index].users)
            with graph.graph.inserting_before(min(users)):
                copy = graph.graph.call_method("clone", (nodes[index],))
            copy.meta["example_value"] = value_of(nodes[index])
            for user in users:
                user.replace_input_with(nodes[index], copy)
            copies.append(copy)
        output.args = ((*output.args[0], *copies),)
        graph.recompile()

    def apply(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Gives the outputs of the graph as it was traced."""
        count = len(results) - len(self.inputs)
        for index, value in zip(self.inputs, results[count:], strict=True):
            if value is not inputs[index]:
                inputs[index].copy_(value)
        # One that is an input, as `contiguous` gives, must not be taken for the tensor that the input is a copy of.
        own = [it[...] if isinstance(it, Tensor) and any(it is given for given in inputs) else it for it in results]
        return [inputs[self.returned[out]] if out in self.returned else own[out] for out in range(count)]


def _output(graph: fx.GraphModule) -> Any:
    return next(iter(reversed(graph.graph.nodes)))


def check_no_python_effects(frame: Frame, scratch: str | None) -> None:
    """Refuses a block that stores to Python objects: it would store to copies, or twice when verified.

    `scratch` names an argument whose entries may be set, because nothing reads them afterwards.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    for variable in effects._get_modified_vars():
        if type(variable).__name__ == "TorchFunctionModeStackVariable":  # a `with` block, which undoes itself
            continue
        if type(variable.mutation_type).__name__.endswith("Existing"):
            name = frame.name_of(variable.source)
            if name is None or name != scratch:
                attributes = list(effects.store_attr_mutations.get(variable, ()))
                changed = readable(".".join([name or "a global", *attributes[:1]]))
                stacks = getattr(effects, "mutation_user_stacks", {}).get(variable, [[]])
                raise refusal(f"it changes {changed} when it runs", "".join(traceback.format_list(stacks[0])))
