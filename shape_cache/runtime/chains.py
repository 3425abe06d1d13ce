"""Runs like blocks that feed each other after one check of them all. A small block's check is much of its Python.

That is right only where no foreign code can run between them, which is for the host's adapter to know.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..blocks.discovery import RegionPlan
from ..compiler import REJECTED
from ..compiler.modules import is_compiled, unpatched_parameters
from ..compiler.watch import Watch
from ..timing.pacing import Pace, place_of
from .lanes import Lane, Row
from .paced import is_settled
from .run import Run


@dataclass(slots=True)
class Chain:
    """One pass through the blocks. Each takes the last one's result as its only positional argument."""

    run: Run
    lane: Lane
    pace: Pace | None
    row: Row
    sizes: Hashable
    inputs: list[Any]
    place: int  # of that argument among the inputs
    kwargs: dict[str, Any]  # held, so that no other object gets one of their ids
    identities: list[Any]
    expected: Tensor | None
    done: int = 0

    def call(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's result, or REJECTED, in which case nothing has changed and the chain has ended."""
        x, self.expected = self.expected, None
        if x is None or len(args) != 1 or args[0] is not x or [*kwargs, *map(id, kwargs.values())] != self.identities:
            return REJECTED
        lane, row, inputs = self.lane, self.row, self.inputs.copy()
        (own, prepared), inputs[self.place] = row.blocks[self.done], x
        if own is not block:
            return REJECTED
        if not row.is_proven:  # the host's options may differ from block to block, in the same way in each pass
            found = lane.shortcut.enter(block, block.forward, args, kwargs, prepared.kept)
            if not (found and found[0] == self.sizes and all(map(_is_same, found[1], inputs))):
                return REJECTED
        try:
            result = lane.shortcut.leave(prepared.program(inputs, lane.operations, prepared.owners, None), ())
        except Exception as error:
            if lane.host.process.must_raise(error):
                raise
            return REJECTED  # the block's own lane then says why
        self.done += 1
        if self.done == len(row.blocks):
            row.is_proven = True
        elif self.done > 1 or _is_like(result, x):  # one program gives one layout
            self.expected = result
        return result

    def end(self) -> None:
        self.lane.bucket.hits += self.done
        self.run.meter.count_compiled(self.done)
        if self.pace:
            self.run.meter.paced[self.pace] += self.done


def lanes_for(run: Run, plan: RegionPlan, first: nn.Module) -> list[Lane]:
    """Those in which only torch's and the host's own code runs for this block."""
    return [
        lane
        for lane in run.lanes.get(plan.id, ())
        if (prepared := lane.blocks.get(first)) and prepared.is_quick
        if not (lane.needs_visit or lane.overwrites or lane.refused)
    ]


def begin_chain(
    run: Run, plan: RegionPlan, holder: nn.ModuleList, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Chain | None:
    """At the first block's call. A block must read nothing from itself but plain values and its parts."""
    block, step = next(iter(holder)), run.meter.current()
    pace = step.case.paces.get(place_of(plan.id, args, kwargs)) if step else None
    if step and pace and not is_settled(run, step, pace):
        return None
    cls: Any = type(block)
    if len(args) != 1 or cls.__call__ is not nn.Module.__call__ or cls._call_impl is not nn.Module._call_impl:
        return None
    for lane in lanes_for(run, plan, block):
        first = lane.blocks.get(block)
        found = first and lane.state.check() and lane.shortcut.enter(block, block.forward, args, kwargs, first.kept)
        if not (first and found and found[0] in lane.sizes):
            continue
        row = first.row
        if not (row and row.holder is holder and row.watch.holds()):
            row = first.row = _row(lane, holder)
        sizes, inputs, _, _ = found
        places = [place for place, input in enumerate(inputs) if input is args[0]]
        if row and len(places) == 1:
            inputs[places[0]], identities = None, [*kwargs, *map(id, kwargs.values())]
            return Chain(run, lane, pace, row, sizes, inputs, places[0], kwargs, identities, args[0])
    return None


def _row(lane: Lane, holder: nn.ModuleList) -> Row | None:
    watches, blocks = [], []
    for block in holder:
        prepared = lane.blocks.get(block)
        if not (prepared and prepared.is_quick and prepared.watch and prepared.watch.holds()):
            return None
        if len(prepared.kept) > 1:  # something in its parts has to be read in each call
            return None
        if unpatched_parameters(block) is None or is_compiled(block):
            return None
        watches.append(prepared.watch)
        blocks.append((block, prepared))
    watch = Watch(holder, list(holder), [], [], set(), lane.shared)
    watch.join(watches, lane.shared)
    return Row(holder, watch, blocks)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is int and one == other)


def _is_like(result: Any, x: Tensor) -> bool:
    return type(result) is Tensor and result.shape == x.shape and result.dtype is x.dtype and result.is_contiguous()
