"""Counts and times what a run does: its block calls, its waits, and the model calls around them."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from ..buckets.header import Header
from ..buckets.workload import Workload
from ..cache.model import ModelCache
from ..cache.region import Region
from ..cache.tally import Measured
from ..timing.gains import Gain, Saving
from ..timing.pacing import Case, Pace
from ..timing.stopwatch import Stopwatch
from .misses import MissRecord
from .record import Activity, RunRecord

log = logging.getLogger("shape_cache")

_KEPT_SIZES = 16
_KNOWN_SHARE = 0.8  # of a run's compiled calls must have been timed, or it is given no speed


class CallKind(NamedTuple):
    """Equal for model calls that are alike in all that bears on their time."""

    device: torch.device
    workload: Workload | None
    setup: Hashable = None  # all else that the host knows to change it
    half: str | None = None  # of a VAE: its encoder and its decoder are timed apart


@dataclass
class ModelCall:
    meter: Meter
    kind: CallKind
    case: Case
    is_timed: bool
    compiled: int = 0
    eager: int = 0
    waited: float = 0.0
    observe: Callable[[], Any] | None = None  # gives what follows its batch
    was_eager_by_choice: bool = False  # in a call for which a bucket could have been used or built


@dataclass
class _Spent:
    """On the model calls of one size."""

    seconds: float = 0.0
    calls: int = 0
    compiled: int = 0  # block calls
    paces: set[Pace] = field(default_factory=set)


_current: ContextVar[ModelCall | None] = ContextVar("model call", default=None)


class Meter:
    def __init__(self, record: RunRecord, model: ModelCache) -> None:
        self._record, self._model, self._paces = record, model, model.paces
        self._spent: defaultdict[Workload | None, _Spent] = defaultdict(_Spent)
        self._regions = len(model.plan.regions)
        self._waited_for: dict[str, int] = {}  # by the region's name: its place in the order of the waits
        self._lock = threading.Lock()
        self._unread: deque[tuple[ModelCall, Stopwatch]] = deque()
        self.paced: defaultdict[Pace, int] = defaultdict(int)  # compiled calls
        self.named_paces: set[Pace] = set()  # those that this run has found to be its buckets'

    @property
    def workload(self) -> Workload | None:
        """That of the model call which this thread is in."""
        call = self.current()
        return call.kind.workload if call else None

    @contextlib.contextmanager
    def model_call(self, kind: CallKind) -> Iterator[ModelCall]:
        device, workload = kind.device, kind.workload
        if outer := self.current():  # as when a decode falls back on a tiled one
            yield outer
            return
        with self._lock:
            if workload and str(workload) not in self._record.sizes and len(self._record.sizes) < _KEPT_SIZES:
                self._record.sizes.append(str(workload))
        watch = Stopwatch(device) if Stopwatch.works_on(device) else None
        call = ModelCall(self, kind, self._paces.case(kind), bool(watch))
        token = _current.set(call)
        try:
            yield call
        finally:
            _current.reset(token)
            with self._lock:
                self._record.compiled_calls += call.compiled
        call.case.calls, call.case.was_compiled = call.case.calls + 1, not call.eager
        if watch and (call.compiled or call.eager):  # a step cache may have skipped all blocks
            watch.stop()
            self._unread.append((call, watch))
            self.read_clocks(wait=False)
            if device.type != "cpu":  # torch's own peak leaves out paged weights, and is not ours to reset
                free, total = torch.get_device_module(device).mem_get_info(device)
                self._record.peak_vram_bytes = max(self._record.peak_vram_bytes or 0, total - free)

    def count_compiled(self, calls: int = 1) -> None:
        if (call := _current.get()) and call.meter is self:
            call.compiled += calls  # the record gets them when the model call ends
        else:
            with self._lock:
                self._record.compiled_calls += calls

    def block_calls(self) -> tuple[int, int]:
        """The compiled and the eager ones so far, in this thread's model call if it has one."""
        call = self.current()
        return (call.compiled, call.eager) if call else (self._record.compiled_calls, self._record.eager_calls)

    def count_eager(self, calls: int = 1) -> None:
        with self._lock:
            self._record.eager_calls += calls
        if call := self.current():
            call.eager += calls

    def count_declined(self, call: ModelCall, miss: MissRecord) -> None:
        """One more block call that runs eagerly because that is faster."""
        with self._lock:
            self._record.eager_calls += 1
            miss.calls += 1
        call.eager += 1
        call.was_eager_by_choice = True

    def count_timed(self, call: ModelCall) -> None:
        """A block call that ran eagerly only in order to be timed."""
        with self._lock:
            self._record.timed_calls += 1
        call.eager += 1

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            with self._lock:
                self._record.wait_seconds += seconds
            if call := self.current():
                call.waited += seconds

    @contextlib.contextmanager
    def doing(self, phase: str, region: Region) -> Iterator[None]:
        """Shows what the job is waiting for."""
        with self._lock:
            number = self._waited_for.setdefault(region.name, len(self._waited_for) + 1)
            forecast = self._model.forecast if phase == "building" else None
            activity = Activity(phase, region.name, number, max(self._regions, number), forecast)
            self._record.activity = activity
        if phase == "building":
            log.info("Shape Cache is building %s (%d of %d).", region.name, number, activity.regions)
        try:
            yield
        finally:
            if self._record.activity is activity:  # else another thread's wait is shown
                self._record.activity = None

    def count_live(self, header: Header, *, built: bool) -> None:
        with self._lock:
            self._record.built += built
            self._record.restored += not built
        if why := header.backed_because:
            self._record.note(f"{header.region_name} is built once for batch 1 and once for larger batches: {why}.")

    def read_clocks(self, *, wait: bool = True) -> None:
        """Adds finished model calls to the record. Without `wait`, only those that the device has caught up with."""
        with self._lock:
            try:
                while self._unread and (wait or self._unread[0][1].ready):
                    call, watch = self._unread.popleft()
                    self._add(call, max(watch.seconds() - call.waited, 0.0))
                for pace in [pace for pace in self.paced.copy() if pace.unread]:
                    pace.read(wait=wait)
            except RuntimeError:  # the device has failed, which is the job's to report
                log.debug("A model call could not be timed", exc_info=True)
                self._unread.clear()
            if wait:
                self._record.gain = self._gain()

    def measured(self) -> list[Measured]:
        """The sizes at which enough of the compiled calls have been timed."""
        found = []
        for workload, spent in self._spent.copy().items():
            timed = [(self.paced.get(pace, 0), pace, it) for pace in spent.paces.copy() if (it := pace.estimate)]
            saving = Saving.total(it.saving.times(calls * pace.elements / it.elements) for calls, pace, it in timed)
            known = sum(calls for calls, _, _ in timed)
            if known and known >= _KNOWN_SHARE * spent.compiled and min(spent.seconds, spent.seconds + saving[0]) > 0:
                about = (str(workload), asdict(workload)) if workload else ("", {})
                found.append(Measured(*about, spent.calls, sum(it.pairs for *_, it in timed), spent.seconds, *saving))
        return found

    def _gain(self) -> Gain | None:
        measured, seconds = self.measured(), sum(spent.seconds for spent in self._spent.values())
        if not measured or len(measured) < sum(spent.compiled > 0 for spent in self._spent.values()):
            return None
        return Gain(seconds, Saving.total(item.gain.saving for item in measured))

    def _add(self, call: ModelCall, seconds: float) -> None:
        path = "mixed" if call.compiled and call.eager else "compiled" if call.compiled else "eager"
        vars(self._record)[f"{path}_seconds"] += seconds
        spent = self._spent[call.kind.workload]
        spent.seconds, spent.calls = spent.seconds + seconds, spent.calls + 1
        spent.compiled += call.compiled
        spent.paces.update(call.case.paces.copy().values())

    def current(self) -> ModelCall | None:
        call = _current.get()
        return call if call and call.meter is self else None
