"""The quick way through a warm block. A run opens a lane for calls like one that it has served the long way."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import nn

from ..blocks.architecture import is_piece
from ..blocks.call import Call
from ..blocks.host.options import Visit
from ..blocks.quick import Quick
from ..blocks.resuming import Journal, patched_attention
from ..cache.region import Bucket, Region
from ..compiler import REJECTED, Binding, Operation, Program, Site
from ..compiler.modules import child_table
from ..compiler.opaque import ATTENTION
from ..shortcuts import Shortcut, write_shortcut
from .failures import failed
from .lanes import Lane, Watched
from .run import Run

log = logging.getLogger("shape_cache")
_MOST_SHORTCUTS = 16  # of a bucket, and lanes of a region. They differ by their layers' classes and their options

_MOST_SIZES = 256


def take_lane(
    run: Run, lanes: list[Lane], block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """The block's result, or REJECTED, in which case nothing has run."""
    for lane in lanes:
        if not lane.state.check():
            continue
        prepared = lane.blocks.get(block)
        if not (prepared and prepared.watch and prepared.watch.holds()):
            prepared = lane.prepare(block, prepared)
        found = prepared and lane.shortcut.enter(block, forward, args, kwargs, prepared.kept)
        if not (prepared and found and found[0] in lane.sizes):
            continue
        _, inputs, options, given = found
        visit = Visit(block, options, args, kwargs) if lane.needs_visit else None
        operations, journal = lane.operations, None
        if prepared.patched or len(lane.patched_attention) > 1:  # one patch may make the graph fail after another
            journal = Journal(lane.program.sites)
            operations = journal.watching(operations, prepared.patched, lane.patched_attention)
        try:
            outputs = prepared.program(inputs, operations, prepared.owners, visit)
        except Exception as error:
            lane.refused.add(block)
            lane.blocks.pop(block, None)
            call = Call(lane.host, block, forward, args, kwargs)
            (journal := journal or Journal(lane.program.sites)).add_failure(error, visit)
            failure = failed(run, lane.region, lane.bucket, call, error, journal, lane.overwrites)
            run.setbacks.remember(lane.region, call, failure)
            raise failure from None
        lane.bucket.hits += 1
        if lane.region.is_block:
            run.meter.count_compiled()
        return lane.shortcut.leave(outputs, given)
    return REJECTED


def open_lane(
    run: Run,
    region: Region,
    bucket: Bucket,
    program: Program,
    binding: Binding,
    call: Call,
    operations: list[Operation],
) -> Lane | None:
    """For a call that the bucket is about to serve by this binding. `program` has the binding's numbers."""
    lanes = run.lanes.setdefault(region.key["region"], [])
    for lane in lanes:
        if lane.bucket is bucket and lane.state.check() and (sizes := _sizes(lane.shortcut, call)):
            if len(lane.sizes) >= _MOST_SIZES:
                lane.sizes.clear()
            lane.sizes.add(sizes)
            return lane
    if len(lanes) >= _MOST_SHORTCUTS or not (shortcut := _shortcut(bucket, binding, call)):
        return None
    host, sites, overwrites = call.host, program.sites, [*binding.overwrites.inputs.values()]
    attention = tuple(
        host.options.inline_attention(site, call.block, call.options)
        if site.kind == ATTENTION and not site.autocast
        else None
        for site in sites
    )
    patched, quick = patched_attention(host, sites, call.options), _quick(sites, call)
    lane = Lane(host, region, bucket, program, shortcut, overwrites, patched, operations, attention, quick)
    lane.sizes.add(_sizes(shortcut, call))
    lane.blocks = run.watched.pop(shortcut, {})
    for prepared in lane.blocks.values():
        prepared.number = 0 if prepared.watch else 1
    lanes.insert(0, lane)
    return lane


@contextlib.contextmanager
def keeping_watches(run: Run, watched: Watched) -> Iterator[None]:
    """Setting all watches up takes about as long as an eager step's Python, which a job of a few steps would feel."""
    run.watched = watched
    try:
        yield
    finally:
        run.watched = Watched()
        watched.clear()
        lanes = (lane for lanes in run.lanes.values() for lane in lanes)
        watched.update({lane.shortcut: lane.blocks for lane in lanes if not is_piece(next(iter(lane.blocks), None))})
        run.release_blocks()  # the host may want to free the blocks before the job ends


def watch_ahead(lanes: list[Lane], block: nn.Module) -> None:
    """Before a call is timed. Setting a watch up can take longer than the call, and is done once in a job."""
    for lane in lanes:
        prepared = lane.blocks.get(block) or lane.prepare(block, None)
        if prepared and not (prepared.watch and prepared.watch.holds()):
            prepared.number = max(prepared.number, 1)
            lane.prepare(block, prepared)


def _quick(sites: Sequence[Site], call: Call) -> list[Quick | None] | None:
    """All or none: foreign code in one layer could change the next."""
    if call.host.options.has_patches(call.options):
        return None
    found: list[Quick | None] = []
    for site in sites:
        is_layer = site.kind != ATTENTION
        found.append(
            call.host.layers.quick(site, call.twin.layers[site.target]) if is_layer and not site.autocast else None
        )
        if is_layer and found[-1] is None:
            return None
    return found


def _sizes(shortcut: Shortcut, call: Call) -> Hashable | None:
    """None if it does not take the call."""
    inspected = shortcut.inspect(child_table(call.block))
    found = inspected and shortcut.enter(call.block, call.forward, call.args, call.given_kwargs, inspected[0])
    return found and found[0]


def _shortcut(bucket: Bucket, binding: Binding, call: Call) -> Shortcut | None:
    for shortcut in bucket.shortcuts:
        if _sizes(shortcut, call):
            return shortcut
    case = binding, call.signature, *(tensor.is_contiguous() for tensor in call.tensors.values())
    if case in bucket.without_shortcut or len(bucket.without_shortcut) >= _MOST_SIZES or not bucket.program:
        return None
    try:
        shortcut = write_shortcut(call, binding, bucket.program.sites)
        if _sizes(shortcut, call):  # it does not take a call that overwrites a strided argument, say
            bucket.shortcuts = [shortcut, *bucket.shortcuts][:_MOST_SHORTCUTS]
            return shortcut
    except Exception:
        log.debug("A call has no shortcut, and so goes the long way", exc_info=True)
    bucket.without_shortcut.add(case)
    return None
