"""A run of statements as a block of its own: a subclass of the real block's class, with those as its `forward`."""

from __future__ import annotations

import functools
import inspect
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from torch import nn

from ..blocks.architecture import PIECE
from ..compiler.graph.inspection import short_file
from ..compiler.modules import child_table
from ..errors import Place
from ..util.digest import digest
from . import syntax
from .flow import NO_CALL, Flow, Node
from .source import FIRST_BODY_LINE, definition, function_from


@dataclass(frozen=True)
class Piece:
    source: str
    home: str  # the name of the Python module whose globals it reads
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: frozenset[str]  # of the block, which it reads itself
    origins: tuple[Place, ...]  # for each line of its body

    @classmethod
    def of(cls, flow: Flow, owner: str, nodes: Sequence[Node], outputs: Sequence[str]) -> Piece:
        inputs: list[str] = []
        known = {owner}
        for node in nodes:
            inputs += [name for name in node.reads if name not in known]
            known.update(node.reads, node.writes)
        # The first tensor is taken to hold the batch.
        first = [name for name in flow.parameters if name not in (owner, "self")][:1]
        inputs.sort(key=lambda name: (name not in first, name in flow.parameters))
        lines, origins = [], []
        for node in nodes:
            own = node.source.splitlines()
            callee = syntax.callee_of(node.call)[1] if node.call else NO_CALL
            lines += own
            origins += [Place(short_file(flow.file), node.lines[0], callee)] * len(own)
        body = "\n".join([*lines, f"return ({''.join(f'{name}, ' for name in outputs)})"])
        source = f"def forward({', '.join([owner, *inputs])}):\n{textwrap.indent(body, ' ')}"
        attributes = syntax.attributes_of(owner, [tree for node in nodes for tree in node.trees])
        assert attributes is not None  # a statement that hands the block on is live
        return cls(source, flow.scope["__name__"], (*inputs,), (*outputs,), frozenset(attributes), (*origins,))

    def with_batch_of(self, tensor: str, batch: str) -> Piece:
        """The same, reading its input `batch` off another. As a number it would be a constant of the graph at 1."""
        heading, _, body = self.source.partition("\n")
        inputs = tuple(name for name in self.inputs if name != batch)
        owner = heading.removeprefix("def forward(").partition(",")[0]
        source = f"def forward({', '.join([owner, *inputs])}):\n {batch} = {tensor}.shape[0]\n{body}"
        return replace(self, source=source, inputs=inputs, origins=(self.origins[0], *self.origins))

    def original(self, place: Place) -> Place:
        line = place.line - FIRST_BODY_LINE
        return self.origins[line] if place.file == _file(self.source) and 0 <= line < len(self.origins) else place


class LeftOut(nn.Module):
    """Stands for the parts of a block that a piece does not call."""

    def forward(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a piece of a block has called a part that it does not have")


class View:
    """A piece on one live block."""

    def __init__(self, piece: Piece, block: nn.Module, foreign: Collection[str]) -> None:
        """`foreign` are the block's attributes in which foreign code runs."""
        cls: type = type(block)
        self._block, reached = block, attributes_reached(cls, piece.attributes)
        self._hidden = dict.fromkeys(name for name in foreign if callable(vars(block).get(name)))
        self._left_out = {*foreign, *(() if reached is None else child_table(block).keys() - reached)}
        self._absent = LeftOut().eval()
        self._children: dict[str, Any] = {}
        self._module: nn.Module = object.__new__(piece_class(cls, piece.home, piece.source))

    def current(self) -> nn.Module:
        """With the attributes that the block has now."""
        children = {
            name: self._absent if name in self._left_out and child is not None else child
            for name, child in child_table(self._block).items()
        }
        if children != self._children:  # else a watch on the table would not hold
            self._children = children
        state = {**vars(self._block), **self._hidden, "_modules": self._children}
        state.pop("forward", None)
        object.__setattr__(self._module, "__dict__", state)
        return self._module


@functools.lru_cache(maxsize=1024)
def piece_class(base: type, home: str, source: str) -> type:
    forward = function_from(source, vars(sys.modules[home]), _file(source))
    members = {"forward": forward, "__module__": __name__, PIECE: (base, home, source)}
    made: type = type(base)(base.__name__, (base,), members)
    return made


def _file(source: str) -> str:
    return f"<piece {digest(source)[:8]}>"


def attributes_reached(cls: type, attributes: Iterable[str]) -> set[str] | None:
    """These, and those that the methods among them read. None if that may be any."""
    pending = list(attributes)
    for name in pending:
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member := member.fget if isinstance(member, property) else member, FunctionType):
            tree, code = definition(member.__code__), member.__code__
            read = syntax.attributes_of(code.co_varnames[0], [tree]) if tree and code.co_argcount else None
            if read is None or read & {"_modules", "__dict__"}:
                return None
            pending += sorted(read.difference(pending))
    return set(pending)
