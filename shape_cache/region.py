"""What is known about one region under one key: its buckets, its traces, and what has failed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from .bucket import Header, Key
from .call import Call
from .compiler import Binding, Program, Trace
from .compiler.numbers import numbers_tensor
from .compiler.shortcut import Shortcut
from .environment import for_threads
from .extent import extent
from .trie import GraphTrie

# Traces beyond one a bucket. A block whose guards fail on every call must not be traced for ever.
SPARE_TRACES = 32
_WORTH_A_TRACE = 8  # calls. After so many, the next new value of a setting is no sign of guards that always fail
_REMEMBERED_SHAPES = 64  # more than one job has, tiles included
_FAILED_SHAPES = 3  # after a block has failed to trace at this many shapes, the shapes are not the cause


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
    proven: set[Hashable] = field(default_factory=set)  # the signatures of calls that it has run to their end
    numbers: dict[tuple[float, ...], torch.Tensor | None] = field(default_factory=dict)  # its traces', on the device
    hits: int = 0
    saved_hits: int = 0  # those that are in the store's notes

    @functools.cached_property
    def covers(self) -> str:
        """In words, which take a millisecond to find and are part of each miss."""
        return str(extent(self.header)["covers"])

    @property
    def overwrites(self) -> bool:
        return any(binding.overwrites.inputs for binding in self.bindings)

    def keep_numbers(self, values: tuple[float, ...], device: torch.device) -> None:
        self.numbers = dict([*self.numbers.items()][-SPARE_TRACES:]) | {values: numbers_tensor(values, device)}

    def prove(self, call: Call) -> None:
        if len(self.proven) >= _REMEMBERED_SHAPES:
            self.proven.clear()
        self.proven.add(call.signature)

    def takes(self, call: Call) -> bool:
        """Whether one of its bindings accepts a call that it covers."""
        return any(binding.accepts(call.shared_frame) for binding in self.bindings)


class Case(Protocol):
    """A call, or what is kept of one."""

    @property
    def signature(self) -> Hashable: ...

    @property
    def circumstances(self) -> Hashable: ...


class Region:
    """Changes are made under `lock`, and replace the lists, so that readers need no lock."""

    def __init__(self, name: str, key: Key, threads: int, *, is_block: bool = True) -> None:
        self.name, self.key, self.is_block = name, key, is_block
        self._keys = key, for_threads(key, threads)
        self.lock = threading.RLock()
        self.traces: list[Trace] = []
        self.backed_because: str | None = None  # why an unbacked batch is not tried again
        self.retired: list[tuple[Bucket, str]] = []  # those that are not to be built again, and why
        self.mourned: set[str] = set()  # the ids of lost buckets, for each of which freeze has given way once
        self._hits_at_last_trace = 0
        self.no_worker_because: str | None = None  # why a worker's build would not be this process's
        self.in_job_because: str | None = None  # why only a real call can build it
        self._trace_failures: dict[Hashable, dict[Hashable, str]] = {}
        self._set_buckets([])

    def covering(self, call: Call) -> list[Bucket]:
        remembered = self._covering
        buckets = remembered.get(call.signature)
        if buckets is None:
            if len(remembered) >= _REMEMBERED_SHAPES:
                remembered.clear()
            buckets = [bucket for bucket in self.buckets if bucket.header.coverage.covers(call.shapes)]
            buckets.sort(key=lambda item: (not item.header.favourite, not item.header.coverage.indexes_in_32_bits))
            remembered[call.signature] = buckets
        return buckets

    def refresh(self, stored: list[Header]) -> None:
        """Takes in what the store holds now, and drops traces that torch has forgotten."""
        old = {bucket.header.id: bucket for bucket in self.buckets}
        known = {header.id: old.get(header.id) or Bucket(header) for header in stored if header.key in self._keys}
        known |= {id: bucket for id, bucket in old.items() if bucket.program}
        if known.keys() != {bucket.header.id for bucket in self.buckets}:
            self._set_buckets(list(known.values()))
        self.traces = [trace for trace in self.traces if trace.alive]

    def add(self, bucket: Bucket) -> None:
        self._set_buckets([*(other for other in self.buckets if other.header.id != bucket.header.id), bucket])

    def drop(self, bucket: Bucket) -> None:
        self._set_buckets([other for other in self.buckets if other is not bucket])

    @property
    def spare_traces(self) -> int:
        return SPARE_TRACES + sum(bucket.program is not None for bucket in self.buckets) - len(self.traces)

    def add_trace(self, trace: Trace) -> None:
        """Where the last one was put to good use, this one takes the place of the oldest that left a binding."""
        hits = sum(bucket.hits for bucket in self.buckets)
        bound = [old for old in self.traces if old.binding and not old.failure]
        is_replacing = self.spare_traces <= SPARE_TRACES // 2 and hits - self._hits_at_last_trace >= _WORTH_A_TRACE
        self.traces = [*(old for old in self.traces if not (is_replacing and old in bound[:1])), trace]
        self._hits_at_last_trace = hits

    def trace_failure(self, call: Case, like: str | None = None) -> str | None:
        """`like` is the id of the bucket in whose manner it was traced."""
        failures = self._trace_failures.get((call.circumstances, like), {}) if self._trace_failures else {}
        return next(iter(failures.values())) if len(failures) >= _FAILED_SHAPES else failures.get(call.signature)

    def remember_trace_failure(self, call: Case, reason: str, like: str | None = None) -> None:
        if len(self._trace_failures) >= _REMEMBERED_SHAPES:
            self._trace_failures.clear()
        self._trace_failures.setdefault((call.circumstances, like), {})[call.signature] = reason

    def forget_trace_failures(self) -> None:
        self._trace_failures.clear()

    def _set_buckets(self, buckets: list[Bucket]) -> None:
        self.buckets = buckets
        self.trie = GraphTrie(bucket.header.steps for bucket in buckets)
        self._covering: dict[Hashable, list[Bucket]] = {}
