"""All that is known about why a region may not be built, or not in the usual way. `builds.decision` reads it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..buckets.coverage import Coverage, Shapes
from ..compiler import Binding, Frame, Trace
from ..errors import Miss, Obstructed
from ..util.digest import digest, portable_code
from ..util.recent import Recent

_REMEMBERED_FAILURES = 64
_FAILED_SHAPES = 3  # after a block has failed to trace at this many shapes, the shapes are not the cause


class Case(Protocol):
    """A call, or what is kept of one."""

    @property
    def signature(self) -> Hashable: ...

    @property
    def circumstances(self) -> Hashable: ...


class FailedBuild(NamedTuple):
    reason: str
    ways: Sequence[Binding | Trace]  # by which a call would reach its graph
    coverage: Coverage | None = None  # for bindings, which leave the sizes to it


@dataclass
class BuildState:
    """Jobs and the builder's thread share it, so a list is replaced and never changed."""

    backed_because: str | None = None  # why an unbacked batch is not tried again
    no_worker_because: str | None = None  # why a worker's build would not be this process's
    in_job_because: str | None = None  # why only a real call can build it
    obstacle: str | None = None  # what a worker has found this machine to lack
    losses: list[str] = field(default_factory=list)  # of workers that crashed, hung or ran out of memory, in a row
    failed_builds: list[FailedBuild] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)  # by id: why an intact bucket is not restored again
    is_split: bool = False  # whether one of its blocks has run in pieces
    obstructions: dict[str, Obstructed] = field(default_factory=dict)  # by the digest of a call's circumstances
    _failed_traces: Recent[Hashable, dict[Hashable, str]] = field(default_factory=lambda: Recent(_REMEMBERED_FAILURES))

    def failed_build(self, shapes: Shapes, frame: Callable[[], Frame]) -> str | None:
        """Why this call's graph is not to be built again."""
        covering = (item for item in self.failed_builds if item.coverage is None or item.coverage.covers(shapes))
        return next((item.reason for item in covering if any(way.accepts(frame()) for way in item.ways)), None)

    def add_failed_build(self, failed: FailedBuild) -> None:
        self.failed_builds = [*self.failed_builds, failed]

    def failed_trace(self, call: Case, like: str | None = None) -> str | None:
        """`like` is the id of the bucket in whose manner it was traced."""
        if like is None and (cause := self.obstruction(call)):
            return str(cause)
        failures = self._failed_traces.get((call.circumstances, like), {}) if self._failed_traces else {}
        return next(iter(failures.values())) if len(failures) >= _FAILED_SHAPES else failures.get(call.signature)

    def obstruction(self, call: Case, takes_any: bool = False) -> Obstructed | None:
        """Why a trace of such a call has failed, at whichever size, if its pieces may fare better."""
        known = self.obstructions
        cause = known and (known.get(_name(call.circumstances)) or (takes_any and next(iter(known.values()))))
        return copy.copy(cause) if isinstance(cause, Obstructed) else None

    def add_failed_trace(self, call: Case, miss: Miss, like: str | None = None) -> None:
        if isinstance(miss, Obstructed) and like is None:
            latest = [*self.obstructions.items(), (_name(call.circumstances), copy.copy(miss))]
            self.obstructions = dict(latest[-_REMEMBERED_FAILURES:])
            return
        key = call.circumstances, like
        self._failed_traces[key] = {**self._failed_traces.get(key, {}), call.signature: str(miss)}

    def forget_failed_traces(self) -> None:
        self._failed_traces.clear()
        self.obstructions = {}


@functools.lru_cache(maxsize=_REMEMBERED_FAILURES)
def _name(circumstances: Hashable) -> str:
    return digest(_portable(circumstances))


def _portable(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(digest(_portable(item)) for item in value)
    return [*map(_portable, value)] if isinstance(value, tuple) else portable_code(value)
