"""What is known about one region under one key: its buckets, its traces, and the state of its builds."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..blocks.call import Call
from ..buckets.extent import extent
from ..buckets.header import Header, Key
from ..buckets.trie import GraphTrie
from ..compiler import Binding, Program, Trace
from ..compiler.environment import for_threads
from ..shortcuts import Shortcut
from ..store import Blobs
from ..util.recent import Recent
from .build_state import BuildState

# Traces beyond one a bucket. A block whose guards fail on every call must not be traced for ever.
SPARE_TRACES = 32
_WORTH_A_TRACE = 8  # calls. After so many, the next new value of a setting is no sign of guards that always fail
_REMEMBERED_SHAPES = 64  # more than one job has, tiles included


@dataclass(eq=False)
class Bucket:
    header: Header
    program: Program | None = None  # None while it is only in the store
    bindings: list[Binding] = field(default_factory=list)  # the latest first
    opened: bool = False  # whether its file has been read for bindings
    unsaved: bool = False
    verified: set[bool] = field(default_factory=set)  # at batch 1 (True), above it (False)
    shortcuts: list[Shortcut] = field(default_factory=list)  # the latest first
    without_shortcut: set[Hashable] = field(default_factory=set)  # calls for which none could be written
    # The signatures of calls that it has run to their end, and its traces' numbers on the device.
    proven: Recent[Hashable, bool] = field(default_factory=lambda: Recent(_REMEMBERED_SHAPES))
    numbers: Recent[tuple[float, ...], Tensor | None] = field(default_factory=lambda: Recent(2 * SPARE_TRACES))
    hits: int = 0
    saved_hits: int = 0  # those that are in the store's notes

    @functools.cached_property
    def covers(self) -> str:
        """In words, which take a millisecond to find and are part of each miss."""
        return str(extent(self.header)["covers"])

    @property
    def overwrites(self) -> bool:
        return any(binding.overwrites.inputs for binding in self.bindings)

    def takes(self, call: Call) -> bool:
        """Whether one of its bindings accepts a call that it covers."""
        return any(binding.accepts(call.shared_frame) for binding in self.bindings)


class Region:
    """A change replaces a list, so that readers need no lock."""

    def __init__(self, name: str, key: Key, threads: int, *, is_block: bool = True) -> None:
        self.name, self.key, self.is_block = name, key, is_block
        self.state = BuildState()
        self.traces: list[Trace] = []
        self.mourned: set[str] = set()  # the ids of lost buckets, for each of which freeze has given way once
        self.cold_lock = threading.RLock()  # held by the job that restores or builds, so that others wait for that
        self._changing = threading.Lock()
        self._keys = key, for_threads(key, threads)
        self._hits_at_last_trace = 0
        self._set_buckets([])

    def covering(self, call: Call) -> list[Bucket]:
        remembered = self._covering
        buckets = remembered.get(call.signature)
        if buckets is None:
            buckets = [bucket for bucket in self.buckets if bucket.header.coverage.covers(call.shapes)]
            buckets.sort(key=lambda item: (not item.header.favourite, not item.header.coverage.indexes_in_32_bits))
            remembered[call.signature] = buckets
        return buckets

    def refresh(self, stored: list[Header]) -> None:
        """Takes in what the store holds now, and drops traces that torch has forgotten."""
        with self._changing:
            old = {bucket.header.id: bucket for bucket in self.buckets}
            known = {item.id: old.get(item.id) or Bucket(item) for item in stored if item.key in self._keys}
            known |= {id: bucket for id, bucket in old.items() if bucket.program}
            if known.keys() != old.keys():
                self._set_buckets(list(known.values()))
            self.traces = [trace for trace in self.traces if trace.alive]

    def add(self, bucket: Bucket) -> None:
        with self._changing:
            self._set_buckets([*(other for other in self.buckets if other.header.id != bucket.header.id), bucket])

    def drop(self, bucket: Bucket) -> None:
        with self._changing:
            self._set_buckets([other for other in self.buckets if other is not bucket])

    def add_trace(self, trace: Trace, replacing: Sequence[Trace] = ()) -> None:
        """Where the last one was put to good use, this one takes the place of the oldest that left a binding."""
        with self._changing:
            hits = sum(bucket.hits for bucket in self.buckets)
            if self.spare_traces <= SPARE_TRACES // 2 and hits - self._hits_at_last_trace >= _WORTH_A_TRACE:
                replacing = [*replacing, *[old for old in self.traces if old.binding][:1]]
            self.traces, self._hits_at_last_trace = [*(old for old in self.traces if old not in replacing), trace], hits

    @property
    def spare_traces(self) -> int:
        return SPARE_TRACES + sum(bucket.program is not None for bucket in self.buckets) - len(self.traces)

    def _set_buckets(self, buckets: list[Bucket]) -> None:
        self.buckets = buckets
        self.trie = GraphTrie(bucket.header.steps for bucket in buckets)
        self._covering: Recent[Hashable, list[Bucket]] = Recent(_REMEMBERED_SHAPES)


def blobs_of(program: Program, binding: Binding | None) -> Blobs:
    return binding.added_to(program.blobs()) if binding else program.blobs()
