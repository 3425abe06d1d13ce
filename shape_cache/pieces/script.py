"""Decides which statements of a function go into pieces.

A piece is as long as it can be: it runs on across lookups, and across branches that lookups decide, since those are
made ahead of it. That is right only if the piece changes no Python object, which its trace has shown. So whenever a
piece does not run compiled, what was looked up ahead is dropped, and its statements run in their own order.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..compiler.graph.inspection import short_file
from ..errors import Place
from . import syntax
from .flow import NO_CALL, PART, Flow, Node, needed_by, returns
from .piece import Piece

WORTH_A_PIECE = 2  # operations, which a kernel could fuse


@dataclass(frozen=True)
class Cuts:
    owner: str  # the parameter that is the block
    attributes: frozenset[str]  # of the block, in which foreign code runs
    names: frozenset[str]  # of variables and global functions that are, or call, foreign code
    places: frozenset[Place]
    work: tuple[tuple[str, int], ...]  # for each of the block's parts, the operations that a call of one stands for


@dataclass(eq=False)
class Leg:
    """The way from a statement to the next live one, or to a question about the way."""

    ahead: list[Node]
    stop: Node | None
    pending: list[Node]
    is_question: bool = False  # then `stop` is an `if`, whose condition can be had now
    answers: dict[bool, Leg] = field(default_factory=dict)
    piece: Piece | None = None
    after: list[Node] = field(default_factory=list)


class Script:
    def __init__(self, flow: Flow, cuts: Cuts) -> None:
        self.flow, self.cuts = flow, cuts
        cut = {node for place in cuts.places if place.file == short_file(flow.file) for node in self._at(place)}
        self.live = {node for node in flow.nodes if not node.test and (node in cut or self._is_live(node))}
        self._cut, self._legs = cut, dict[Node, Leg]()

    def leg(self, start: Node) -> Leg:
        if start not in self._legs:
            self._legs[start] = self._planned(start, [])
        return self._legs[start]

    def answered(self, leg: Leg, answer: bool) -> Leg:
        assert leg.stop
        if answer not in leg.answers:
            leg.answers[answer] = self._planned(leg.stop.branches[answer], [*leg.pending])
        return leg.answers[answer]

    def _planned(self, node: Node | None, pending: list[Node]) -> Leg:
        ahead: list[Node] = []
        while node and node not in self.live:
            written = {name for other in pending for name in other.writes}
            if node.test:
                if node.test.is_clerical and written.isdisjoint(node.test.reads):
                    return Leg(ahead, node, pending, is_question=True)
                if node in self._cut or self._is_foreign(node) or self.live.intersection(node.inner):
                    break
                if returns(node.trees[-1]):
                    break
            elif node.is_clerical:
                is_free = written.isdisjoint(node.reads) and not any(_touches(other, node.writes) for other in pending)
                if is_free and (self._is_foreign(node) or not _belongs_in_a_graph(node)):
                    ahead.append(node)
                    node = node.next
                    continue
                if self._is_foreign(node):
                    break
            if self._would_hold_memory(pending, node):
                break
            pending.append(node)
            node = node.next
        return self._ended(Leg(ahead, node, pending))

    def _would_hold_memory(self, pending: list[Node], node: Node) -> bool:
        """A piece keeps its inputs to its end. So it ends before a product, once it is done with a live result."""
        called = syntax.attributes_of(self.cuts.owner, [node.call.func]) if node.call else None
        is_product = any(work != 1 for name, work in self.cuts.work if name in (called or ()))
        if not is_product or sum(map(self._work, pending)) < WORTH_A_PIECE:
            return False
        inputs, written = set[str](), set[str]()
        for other in pending:
            inputs |= set(other.reads) - written
            written.update(other.writes)
        results = {name for live in self.live for name in live.writes}
        return any(name in written or name not in node.needed for name in inputs & results)

    def _ended(self, leg: Leg) -> Leg:
        nodes, needed = [*leg.pending], set(needed_by(leg.stop))
        while nodes and (nodes[-1].is_clerical or _name_called(nodes[-1]) in syntax.VIEWS):
            leg.after.insert(0, nodes.pop())
            needed = needed.difference(leg.after[0].writes).union(leg.after[0].reads)
        if sum(map(self._work, nodes)) < WORTH_A_PIECE:
            return leg
        outputs = [name for name in dict.fromkeys(name for node in nodes for name in node.writes) if name in needed]
        for index, node in enumerate(nodes):  # a size is no result of a graph, so it is also looked up ahead
            earlier, others = nodes[:index], [other for other in nodes if other is not node]
            is_given = not any(name in other.writes for other in earlier for name in node.reads)
            is_own = not any(_touches(it, node.writes) for it in earlier) and not _are_written(others, node.writes)
            if node.is_clerical and is_given and is_own and set(node.writes).isdisjoint(node.reads):
                leg.ahead.append(node)
                outputs = [name for name in outputs if name not in node.writes]
        leg.piece = Piece.of(self.flow, self.cuts.owner, nodes, outputs)
        return leg

    def _at(self, place: Place) -> list[Node]:
        nodes = [node for node in self.flow.nodes if place.line in node.lines]
        named = [node for node in nodes if (_name_called(node) or NO_CALL) == place.callee]
        helpers = [
            node for node in (named if place.callee else nodes) if node.call and isinstance(node.call.func, ast.Name)
        ]
        if helpers:  # their other calls would fail too
            return [node for node in self.flow.nodes if _name_called(node) in map(_name_called, helpers)]
        of_parts = [node for node in nodes if node.call and syntax.callee_of(node.call)[0] == self.cuts.owner]
        compound = [node for node in of_parts if self._work(node) >= WORTH_A_PIECE]
        return named or (place.callee and (compound or of_parts)) or nodes

    def _is_live(self, node: Node) -> bool:
        if node.is_clerical:
            return False
        calls = (item for tree in node.trees for item in ast.walk(tree) if isinstance(item, ast.Call))
        return (
            any(map(syntax.stores_to_objects, node.trees))
            or self._is_foreign(node)
            or any(map(self._calls_a_value, calls))
        )

    def _is_foreign(self, node: Node) -> bool:
        attributes = syntax.attributes_of(self.cuts.owner, node.trees)
        names = {name for tree in node.trees for name in syntax.names(tree, ast.Load)}
        return attributes is None or bool(attributes & self.cuts.attributes or names & self.cuts.names)

    def _calls_a_value(self, call: ast.Call) -> bool:
        """As a patch is called: `patch(x)`, `patches[name](x)`."""
        root, _ = syntax.callee_of(call)
        return not isinstance(call.func, ast.Attribute) and root in self.flow.variables and root != self.cuts.owner

    def _work(self, node: Node) -> int:
        work, layers = 0, dict(self.cuts.work)
        for item in () if node.is_clerical else (item for tree in node.trees for item in ast.walk(tree)):
            if isinstance(item, ast.Call) and not syntax.is_clerical(item):
                root, name = syntax.callee_of(item)
                is_idle = name in (*syntax.VIEWS, *syntax.MOSTLY_IDLE) or "attention" in name
                work += layers.get(name, WORTH_A_PIECE) if root == self.cuts.owner else not is_idle
            work += isinstance(item, ast.AugAssign) or (isinstance(item, ast.BinOp) and not syntax.is_size(item))
        return work


@functools.lru_cache(maxsize=256)
def script_of(flow: Flow, cuts: Cuts) -> Script:
    return Script(flow, cuts)


def _belongs_in_a_graph(node: Node) -> bool:
    """A size that a graph reads for itself stays tied to its tensor, and a weight stays the block's."""
    return syntax.asks_about_tensors(node.trees[-1]) or any(name.startswith(PART) for name in node.writes)


def _touches(node: Node, names: Sequence[str]) -> bool:
    return any(name in node.reads or name in node.writes for name in names)


def _are_written(nodes: Sequence[Node], names: Sequence[str]) -> bool:
    return any(name in node.writes for node in nodes for name in names)


def _name_called(node: Node) -> str | None:
    return syntax.callee_of(node.call)[1] if node.call else None
