"""A region's graphs as a trie of their operations, to say where a new graph leaves the known ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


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
