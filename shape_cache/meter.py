"""Counts and times what a run does: its block calls, its waits, and the model calls around them."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from .record import RunRecord
from .speeds import Speeds
from .stopwatch import Stopwatch
from .workload import Workload

log = logging.getLogger("shape_cache")

_KEPT_SIZES = 16


@dataclass
class _ModelCall:
    meter: Meter
    workload: Workload | None
    setup: Hashable
    compiled: int = 0
    eager: int = 0
    waited: float = 0.0


_current: ContextVar[_ModelCall | None] = ContextVar("model call", default=None)


class Meter:
    def __init__(self, record: RunRecord, speeds: Speeds) -> None:
        self._record, self._speeds = record, speeds
        self._lock = threading.Lock()
        self._unread: deque[tuple[_ModelCall, Stopwatch]] = deque()

    @property
    def workload(self) -> Workload | None:
        """That of the model call which this thread is in."""
        call = self._call()
        return call.workload if call else None

    @contextlib.contextmanager
    def model_call(self, device: torch.device, workload: Workload | None, setup: Hashable = None) -> Iterator[None]:
        """One step of a denoiser, or one decode. `setup` is all else that the adapter knows to change its time."""
        if self._call():  # as when a decode falls back on a tiled one
            yield
            return
        with self._lock:
            if workload and str(workload) not in self._record.sizes and len(self._record.sizes) < _KEPT_SIZES:
                self._record.sizes.append(str(workload))
        call = _ModelCall(self, workload, setup)
        watch = Stopwatch(device) if Stopwatch.works_on(device) else None
        token = _current.set(call)
        try:
            yield
        finally:
            _current.reset(token)
        if watch and (call.compiled or call.eager):  # a step cache may have skipped all blocks
            watch.stop()
            self._unread.append((call, watch))
            self.read_clocks(wait=False)

    def count(self, *, compiled: bool) -> None:
        with self._lock:
            self._record.compiled_calls += compiled
            self._record.eager_calls += not compiled
        if call := self._call():
            call.compiled += compiled
            call.eager += not compiled

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            with self._lock:
                self._record.wait_seconds += seconds
            if call := self._call():
                call.waited += seconds

    def read_clocks(self, *, wait: bool = True) -> None:
        """Adds finished model calls to the record. Without `wait`, only those that the device has caught up with."""
        with self._lock:
            try:
                while self._unread and (wait or self._unread[0][1].ready):
                    call, watch = self._unread.popleft()
                    self._add(call, max(watch.seconds() - call.waited, 0.0))
            except RuntimeError:  # the device has failed, which is the job's to report
                log.debug("A model call could not be timed", exc_info=True)
                self._unread.clear()

    def _add(self, call: _ModelCall, seconds: float) -> None:
        path = "mixed" if call.compiled and call.eager else "compiled" if call.compiled else "eager"
        vars(self._record)[f"{path}_seconds"] += seconds
        if call.workload and path != "mixed" and seconds:
            self._speeds.add(call.workload, (call.setup, call.compiled + call.eager), path, seconds)

    def _call(self) -> _ModelCall | None:
        call = _current.get()
        return call if call and call.meter is self else None
