"""What the quick way keeps: a lane for each bucket and kind of call, and what it has found in each block."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..blocks.architecture import parts
from ..blocks.host import Host
from ..blocks.quick import Quick
from ..blocks.resuming import patched_layers
from ..cache.region import Bucket, Region
from ..compiler import Inline, Operation, Program
from ..compiler.modules import child_table, unpatched_parameters
from ..compiler.opaque import ATTENTION
from ..compiler.watch import Shared, TorchState, Watch
from ..shortcuts import Shortcut

_WATCHED_CALLS = range(2, 6)  # not a block's first, which may be its last. One that keeps changing is given up


@dataclass(slots=True)
class Prepared:
    """What a lane has found in one block."""

    kept: Sequence[Any]
    program: Program
    owners: Sequence[Any]
    watch: Watch | None  # without one it serves a single call
    number: int
    is_quick: bool = False  # whether only torch's and the host's own code runs in it
    patched: list[int] = field(default_factory=list)  # the sites of the layers in which foreign code runs
    row: Row | None = None  # which it is the first of


@dataclass(slots=True)
class Row:
    """Blocks that run as a chain."""

    holder: nn.ModuleList
    watch: Watch  # of the blocks themselves too, which therefore have no interceptor
    blocks: list[tuple[nn.Module, Prepared]]
    is_proven: bool = False  # whether each has passed its own check in a whole pass


@dataclass(eq=False)
class Lane:
    host: Host
    region: Region
    bucket: Bucket
    program: Program
    shortcut: Shortcut
    overwrites: list[str]  # the arguments' names
    patched_attention: list[int]  # those sites, if foreign code runs in them
    operations: list[Operation]
    attention: tuple[Inline | None, ...]  # by site
    quick: list[Quick | None] | None  # by site, if every layer has one
    state: Any = field(default_factory=TorchState)
    shared: Shared = field(default_factory=Shared)
    sizes: set[Hashable] = field(default_factory=set)  # those that the bucket has served in this run
    blocks: dict[nn.Module, Prepared] = field(default_factory=dict)
    refused: set[nn.Module] = field(default_factory=set)  # those that have failed in it

    @functools.cached_property
    def needs_visit(self) -> bool:
        pairs = zip(self.program.sites, self.attention, strict=True)
        return any(site.kind == ATTENTION and not inline for site, inline in pairs)

    @functools.cached_property
    def _careful_program(self) -> Program:
        return self.program.inlined(self.attention)

    @functools.cached_property
    def _quick_program(self) -> Program:
        pairs = zip(self.quick or (), self.attention, strict=True)
        return self.program.inlined(tuple(quick.inline if quick else inline for quick, inline in pairs))

    def prepare(self, block: nn.Module, earlier: Prepared | None) -> Prepared | None:
        found = None if block in self.refused else self.shortcut.inspect(child_table(block))
        if found is None:
            self.blocks.pop(block, None)
            return None
        kept, layers = found
        number = earlier.number + 1 if earlier else 1
        prepared = self.blocks[block] = Prepared(kept, self._careful_program, layers, None, number)
        if number in _WATCHED_CALLS:
            inside = [part for path, part in parts(block, self.host.layers) if path]
            called = [layer for layer in layers if layer is not None]
            pairs = zip(self.quick or (), layers, strict=False)
            if self.quick is not None and all(quick.takes(layer) for quick, layer in pairs if quick):
                prepared.program, prepared.is_quick = self._quick_program, True
                prepared.owners = [layer if layer is None else unpatched_parameters(layer) for layer in layers]
                tables = zip(self.quick, prepared.owners, strict=True)
                read = [(table, name) for quick, table in tables if quick for name in quick.read]
                prepared.watch = Watch(block, inside, called, read, set(), self.shared)
            else:
                paged = {id(layer) for layer in called if not self.host.layers.state_of(layer)}
                prepared.watch = Watch(block, inside, [], [], paged, self.shared)
        prepared.patched = [] if prepared.is_quick else patched_layers(self.host, layers)
        return prepared


class Watched(dict[Shortcut, dict[nn.Module, Prepared]]):
    """What one sampling pass leaves for the next. It holds the blocks, so it belongs on what holds them anyway."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Watched, ()
