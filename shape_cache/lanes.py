"""The quick way through a warm block. A run opens a lane for calls like one that it has served the long way."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from .call import Call
from .compiler import REJECTED, Binding, Operation, Program
from .compiler.shortcut import Shortcut, TorchState, write_shortcut
from .failures import failed
from .region import Bucket, Region
from .serving import Visit

if TYPE_CHECKING:
    from .run import Run

log = logging.getLogger("shape_cache")

_MOST_SHORTCUTS = 16  # of a bucket, and lanes of a region. They differ by their layers' classes and their options
_MOST_SIZES = 256


@dataclass(eq=False)
class Lane:
    region: Region
    bucket: Bucket
    program: Program
    shortcut: Shortcut
    overwrites: bool
    operations: list[Operation]
    state: Any = field(default_factory=TorchState)
    sizes: set[Hashable] = field(default_factory=set)  # those that the bucket has served in this run
    refused: set[int] = field(default_factory=set)  # the ids of blocks that have failed in it


def take_lane(
    run: Run, lanes: list[Lane], block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """The block's result, or REJECTED, in which case nothing has run."""
    for lane in lanes:
        found = lane.shortcut.enter(block, forward, args, kwargs)
        if found is None or found[0] not in lane.sizes or not lane.state.check() or id(block) in lane.refused:
            continue
        _, inputs, owners, given = found
        try:
            outputs = lane.program(inputs, lane.operations, owners)
        except Exception as error:
            lane.refused.add(id(block))
            call = Call(run.model.host, block, forward, args, kwargs)
            with run.remembering_misses(lane.region, call):
                raise failed(run, lane.region, lane.bucket, call, error, can_undo=not lane.overwrites) from None
        lane.bucket.hits += 1
        if lane.region.is_block:
            run.meter.count(compiled=True)
        return lane.shortcut.leave(outputs, given)
    return REJECTED


def open_lane(
    run: Run, region: Region, bucket: Bucket, binding: Binding, call: Call, operations: list[Operation]
) -> Lane | None:
    """For a call that the bucket is about to serve by this binding."""
    lanes = run.lanes.setdefault(region.key["region"], [])
    given = call.block, call.forward, call.args, call.given_kwargs
    for lane in lanes:
        if lane.bucket is bucket and lane.state.check() and (found := lane.shortcut.enter(*given)):
            if len(lane.sizes) >= _MOST_SIZES:
                lane.sizes.clear()
            lane.sizes.add(found[0])
            return lane
    if len(lanes) < _MOST_SHORTCUTS and bucket.program and (shortcut := _shortcut(bucket, binding, call, given)):
        lane = Lane(region, bucket, bucket.program, shortcut[0], bool(binding.overwrites.inputs), operations)
        lane.sizes.add(shortcut[1])
        lanes.insert(0, lane)
        return lane
    return None


def _shortcut(bucket: Bucket, binding: Binding, call: Call, given: tuple[Any, ...]) -> tuple[Shortcut, Hashable] | None:
    for shortcut in bucket.shortcuts:
        if found := shortcut.enter(*given):
            return shortcut, found[0]
    case = binding, call.signature, *(tensor.is_contiguous() for tensor in call.tensors.values())
    if case in bucket.without_shortcut or len(bucket.without_shortcut) >= _MOST_SIZES or not bucket.program:
        return None
    try:
        shortcut = write_shortcut(call, binding, bucket.program.sites, Visit)
        if found := shortcut.enter(*given):  # it does not take a call that overwrites a strided argument, say
            bucket.shortcuts = [shortcut, *bucket.shortcuts][:_MOST_SHORTCUTS]
            return shortcut, found[0]
    except Exception:
        log.debug("A call has no shortcut, and so goes the long way", exc_info=True)
    bucket.without_shortcut.add(case)
    return None
