"""Decides which buffers the generated kernels may write to, so that nothing has to be copied around a graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..opaque import ATTENTION, UNBIASED, WEIGHTS, kind_of


def write_in_place(lowered: fx.GraphModule, overwritten: Sequence[int]) -> None:
    """Has a graph that returns the new values of these inputs last store them there, and return the inputs."""
    graph = lowered.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for index, value in zip(overwritten, results[len(results) - len(overwritten) :], strict=True):
        with graph.inserting_before(output):
            store = graph.call_function(torch.ops.aten.copy_.default, (inputs[index], value))
        store.meta["val"] = inputs[index].meta["val"]
        results = [inputs[index] if result is value else result for result in results]
    output.args = (tuple(results),)
    lowered.recompile()


class SchedulePasses:
    """Passes over Inductor's schedule."""

    def protect(self, nodes: list[Any]) -> list[Any]:
        """Live weights must never be overwritten, nor what a patch on attention may have kept."""
        from torch._inductor.virtualized import V

        self._graph: Any = V.graph
        operations: list[Any] = self._graph.operations
        for operation in operations:
            node = getattr(operation, "fx_node", None)
            kind = kind_of(node) if node and getattr(operation, "op_overload", None) else None
            if kind in (ATTENTION, WEIGHTS):
                kept = [operation, *getattr(operation, "outputs", ()), *operation.inputs]
            else:
                kept = operation.outputs[1:] if kind == UNBIASED else []
            self._graph.never_reuse_buffers.update(buffer.get_name() for buffer in kept)
        return nodes

    def postpone_writes(self, nodes: list[Any]) -> list[Any]:
        """Moves the kernels that overwrite an input to the end, with all that must follow them."""
        late, names = [], set[str]()
        for node in nodes:
            if self._writes_input(node) or not names.isdisjoint(node.ancestors):
                late.append(node)
                names.update(node.get_operation_names())
        return [node for node in nodes if node not in late] + late

    @property
    def writes_last(self) -> bool:
        """After the build: whether no call that could fail comes after a write to an input."""
        late = itertools.dropwhile(lambda node: not self._writes_input(node), self._graph.scheduler.nodes)
        return not any(node.is_extern() for node in late)

    def _writes_input(self, node: Any) -> bool:
        written = (name for buffer in node.get_outputs() for name in buffer.get_mutations())
        return any(name in self._graph.graph_inputs for name in written)
