"""Writes a run's misses into its record."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable, Sequence

from ..blocks.call import Call
from ..buckets.trie import Step
from ..cache.region import Region
from ..errors import Miss, MissError, NotWarm, OverLimit, Queued, summary
from .meter import Meter
from .misses import MissRecord
from .record import KEPT_REASONS, RunRecord

log = logging.getLogger("shape_cache")


class MissLog:
    def __init__(self, record: RunRecord, meter: Meter, *, may_stop: bool) -> None:
        self._record, self._meter, self._may_stop = record, meter, may_stop
        self.last: str | None = None
        self._lock = threading.Lock()
        self._known: dict[Hashable, MissRecord] = {}

    def missed(self, name: str, error: Exception, region: Region | None = None, call: Call | None = None) -> None:
        """Counts the region's call as eager, or raises MissError."""
        if isinstance(error, Miss):
            miss = str(error)
        else:
            miss = f"an error came up on the way to its build ({summary(error)})"
            log.debug("Dispatch failed", exc_info=error)
        stops = self._may_stop and (self._record.frozen or isinstance(error, OverLimit))
        record = self._count(name, "stopped" if stops else "eager", miss)
        if record and region and call and isinstance(error, (NotWarm, Queued)):
            try:
                record.explain(region, call, self._record.settings.policy, self._meter.workload, error)
                record.draw_tree(region, call, error.steps if isinstance(error, NotWarm) else None)
            except Exception:  # the job finishes, if with a plainer record
                log.debug("A miss could not be explained", exc_info=True)
        if stops:
            self._record.note(f"{name} stopped the job: {miss}.")
            remedy = "switch freeze off" if self._record.frozen else "raise max_graphs"
            raise MissError(
                f"Shape Cache has no build for {name}: {miss}. The job stopped because on_miss is 'error'. "
                f"Set on_miss to 'eager' to run it uncompiled, or {remedy} to build it."
            ) from None
        self._meter.count_eager()
        if isinstance(error, Queued) and (step := self._meter.current()):
            step.was_eager_by_choice = True
        self.last = f"{name} ran uncompiled: {miss}"
        self._record.note(f"{self.last}.")

    def record_of(self, name: str, detail: str) -> MissRecord | None:
        """That of a call which has just run eagerly for this reason, unless the run has too many."""
        return self._known.get((name, "eager", detail, self._meter.workload))

    def built_again(self, region: Region, call: Call, why: str, steps: Sequence[Step]) -> None:
        """Before the new bucket joins the region."""
        self._record.note(f"{region.name} was built again: {why}.")
        if record := self._count(region.name, "built", why):
            record.explain(region, call, self._record.settings.policy, self._meter.workload, None)
            record.draw_tree(region, call, steps)

    def build_failed(self, reason: str) -> None:
        """In the background, perhaps long after the run has ended."""
        self._record.note(f"{reason}.")
        self._record.queued_builds = False
        for miss in self._record.misses.copy():
            if miss.detail.startswith(Queued.WORDS):
                miss.cause = reason

    def builds_ended(self, are_met: bool) -> None:
        """Those that the run has left to the background. It is told of any failure first."""
        self._record.queued_builds &= are_met
        words = Queued.DONE if self._record.queued_builds else Queued.UNMET

        def in_hindsight(text: str) -> str:
            return text.replace(Queued.WORDS.removeprefix("it "), words).replace(f"{words}, because", f"{words}:")

        for miss in self._record.misses.copy():
            miss.cause, miss.detail = map(in_hindsight, (miss.cause, miss.detail))
        self._record.reword(in_hindsight)

    def _count(self, name: str, outcome: str, detail: str) -> MissRecord | None:
        """The miss's record, if this call is the first like it."""
        workload = self._meter.workload
        with self._lock:
            record = self._known.get((name, outcome, detail, workload))
            if record is None and len(self._known) < KEPT_REASONS:
                record = MissRecord(name, outcome, str(workload) if workload else None, detail, cause=detail)
                self._known[name, outcome, detail, workload] = record
                self._record.misses.append(record)
            if record:
                record.calls += 1
        return record if record and record.calls == 1 else None
