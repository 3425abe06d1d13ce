"""One model's background builds: which runs still wait for some, and from when a run may see a finished one."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..buckets.header import Header
from ..compiler import Binding

_KEPT_DELIVERIES = 256


@dataclass
class Delivery:
    header: Header
    binding: Binding | None
    visible_from: float = math.inf  # in the ledger's own ticks


@dataclass(eq=False)
class Batch:
    """The builds that one run has asked for."""

    note: Callable[[str], None]  # adds a reason to that run's record
    fail: Callable[[str], None]  # and one that takes back its promise of a build
    end: Callable[[bool], None]  # when it has none left and its run has ended, with whether all were met
    open: int = 0
    closed: bool = False
    is_unmet: bool = False  # whether one has ended with no bucket
    failed: set[str] = field(default_factory=set)  # regions; with any, the run does not count
    count_run: Callable[[], None] | None = None
    deliveries: list[Delivery] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tick = 0
        self._batches: list[Batch] = []
        self._deliveries: deque[Delivery] = deque(maxlen=_KEPT_DELIVERIES)

    def now(self) -> int:
        return self._tick

    def unseen(self, tick: int) -> list[Delivery]:
        """The buckets that a run which began at `tick` does not use."""
        with self._lock:
            return [delivery for delivery in self._deliveries if delivery.visible_from > tick]

    def has_delivered(self, id: str) -> bool:
        return any(delivery.header.id == id for delivery in self.unseen(-1))

    @property
    def is_waiting(self) -> bool:
        return any(batch.open for batch in self._batches)

    @property
    def uncounted_runs(self) -> int:
        """A run enters the stored count when its builds are done, so that a restart cannot freeze half a model."""
        return sum(batch.count_run is not None and not batch.failed for batch in self._batches)

    def change(self, batch: Batch, *, open: int = 0) -> None:
        with self._lock:
            batch.open += open
            is_done = batch.closed and not batch.open
            if is_done and batch.count_run and not batch.failed:
                batch.count_run()
                batch.count_run = None
            if is_done:
                batch.end(not (batch.is_unmet or batch.failed))
            self._batches = [other for other in self._batches if other is not batch] + [batch] * (not is_done)

    def publish(self, batch: Batch) -> None:
        """Once its deliveries are stored. Each serves the next run, and none a run that has begun."""
        with self._lock:
            self._tick += 1
            while batch.deliveries:
                batch.deliveries.pop().visible_from = self._tick

    def close(self, batch: Batch, count_run: Callable[[], None] | None) -> None:
        with self._lock:
            batch.closed, batch.count_run = True, count_run
            self.change(batch)

    def deliver(self, batch: Batch, delivery: Delivery) -> None:
        """Before the bucket is stored."""
        with self._lock:
            self._deliveries.append(delivery)
            batch.deliveries.append(delivery)
