"""The quick way through a warm block. A run opens a lane for calls like one that it has served the long way."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from .architecture import parts
from .call import Call
from .compiler import REJECTED, Binding, Inline, Operation, Program, Site
from .compiler.modules import child_table, unpatched_parameters
from .compiler.opaque import ATTENTION
from .compiler.shortcut import Shared, Shortcut, TorchState, Watch, write_shortcut
from .failures import failed
from .host import Host
from .region import Bucket, Region
from .resuming import Journal, patched_attention, patched_layers
from .serving import Quick, Visit

if TYPE_CHECKING:
    from .run import Run

log = logging.getLogger("shape_cache")

_MOST_SHORTCUTS = 16  # of a bucket, and lanes of a region. They differ by their layers' classes and their options
_MOST_SIZES = 256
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
            inside = [part for path, part in parts(block, self.host) if path]
            called = [layer for layer in layers if layer is not None]
            pairs = zip(self.quick or (), layers, strict=False)
            if self.quick is not None and all(quick.takes(layer) for quick, layer in pairs if quick):
                prepared.program, prepared.is_quick = self._quick_program, True
                prepared.owners = [layer if layer is None else unpatched_parameters(layer) for layer in layers]
                tables = zip(self.quick, prepared.owners, strict=True)
                read = [(table, name) for quick, table in tables if quick for name in quick.read]
                prepared.watch = Watch(block, inside, called, read, set(), self.shared)
            else:
                paged = {id(layer) for layer in called if not self.host.state_of(layer)}
                prepared.watch = Watch(block, inside, [], [], paged, self.shared)
        prepared.patched = [] if prepared.is_quick else patched_layers(self.host, layers)
        return prepared


class Watched(dict[Shortcut, dict[nn.Module, Prepared]]):
    """What one sampling pass leaves for the next. It holds the blocks, so it belongs on what holds them anyway."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Watched, ()


@contextlib.contextmanager
def keeping_watches(run: Run, watched: Watched) -> Iterator[None]:
    """Setting all watches up takes about as long as an eager step's Python, which a job of a few steps would feel."""
    run.watched = watched
    try:
        yield
    finally:
        run.watched = Watched()
        watched.clear()
        watched.update({lane.shortcut: lane.blocks for lanes in run.lanes.values() for lane in lanes})
        run.lanes.clear()  # the host may want to free the blocks before the job ends


def watch_ahead(lanes: list[Lane], block: nn.Module) -> None:
    """Before a call is timed. Setting a watch up can take longer than the call, and is done once in a job."""
    for lane in lanes:
        prepared = lane.blocks.get(block) or lane.prepare(block, None)
        if prepared and not (prepared.watch and prepared.watch.holds()):
            prepared.number = max(prepared.number, 1)
            lane.prepare(block, prepared)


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
            run.remember_miss(lane.region, call, failure)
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
        host.inline_attention(site, call) if site.kind == ATTENTION and not site.autocast else None for site in sites
    )
    patched, quick = patched_attention(host, sites, call.options), _quick(sites, call)
    lane = Lane(host, region, bucket, program, shortcut, overwrites, patched, operations, attention, quick)
    lane.sizes.add(_sizes(shortcut, call))
    lane.blocks = run.watched.pop(shortcut, {})
    for prepared in lane.blocks.values():
        prepared.number = 0 if prepared.watch else 1
    lanes.insert(0, lane)
    return lane


def _quick(sites: Sequence[Site], call: Call) -> list[Quick | None] | None:
    """All or none: foreign code in one layer could change the next."""
    if call.host.has_patches(call.options):
        return None
    found: list[Quick | None] = []
    for site in sites:
        is_layer = site.kind != ATTENTION
        found.append(call.host.quick(site, call.twin.layers[site.target]) if is_layer and not site.autocast else None)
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
