"""A region's graphs as a trie of their operations, to say where a new graph leaves the known ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Step(NamedTuple):
    operation: str
    source: str  # "folder/file.py:line"

    def __str__(self) -> str:
        return f"{self.operation} ({self.source})" if self.source else self.operation


_END = Step("the end of the graph", "")
_Node = dict[Step, "_Node"]


class GraphTrie:
    def __init__(self, graphs: Iterable[Iterable[Step]] = ()) -> None:
        self._root: _Node = {}
        for steps in graphs:
            self.add(steps)

    def add(self, steps: Iterable[Step]) -> None:
        node = self._root
        for step in (*steps, _END):
            node = node.setdefault(step, {})

    def divergence(self, steps: Iterable[Step]) -> str | None:
        """Where these steps leave the trie. None if it is empty or holds the same steps."""
        node = self._root
        for step in (*steps, _END):
            if not node:
                break
            if step not in node:
                known = " or ".join(map(str, node))
                return f"its graph leaves the known ones at {step}, where they have {known}"
            node = node[step]
        return None


def divergence_tree(graphs: Sequence[tuple[Sequence[Step], Any]], start: int = 0) -> dict[str, Any]:
    """The trie of these (steps, leaf) pairs, with each stretch that they share folded into one node."""
    end, first = start, graphs[0][0]
    while all(len(steps) > end and steps[end] == first[end] for steps, _ in graphs):
        end += 1
    branches: dict[Step, list[tuple[Sequence[Step], Any]]] = {}
    for steps, leaf in graphs:
        if len(steps) > end:
            branches.setdefault(steps[end], []).append((steps, leaf))
    return {
        "operations": end - start,
        "first": str(first[start]) if end > start else None,
        "leaves": [leaf for steps, leaf in graphs if len(steps) == end],
        "branches": [divergence_tree(members, end) for members in branches.values()],
    }
