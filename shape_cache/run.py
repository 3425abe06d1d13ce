"""One job on one model: its settings, whether it is frozen, and the counts of what really ran."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Hashable, Iterable, Iterator

from .bucket import Header
from .call import Call
from .discovery import RegionPlan
from .errors import Miss, MissError, OverLimit, summary
from .model import ModelCache
from .region import Bucket, Region
from .report import RunRecord
from .settings import Settings
from .warmup import Warmup

log = logging.getLogger("shape_cache")

_KEPT_REASONS = 32


class Run:
    def __init__(self, model: ModelCache, settings: Settings, record: RunRecord) -> None:
        self.model, self.settings, self.record = model, settings, record
        self.failed_buckets: dict[Bucket, str] = {}
        self.unverified_buckets: set[Bucket] = set()  # not compared again in this run
        self.warmup: Warmup | None = None
        self._lock = threading.RLock()
        self._stored: list[Header] | None = None
        self._misses: dict[Hashable, tuple[type[Miss], str]] = {}

    @property
    def frozen(self) -> bool:
        return self.record.frozen

    def region(self, plan: RegionPlan, call: Call) -> Region:
        with self._lock:
            if self.warmup is None:  # Only a call shows the device. The answer then holds for the whole run.
                self.warmup = Warmup(self.model, self.model.install_key(call.ambient), self.note)
                self.record.frozen = self.warmup.begin(self.settings, self.stored_headers)
        return self.model.region(plan, call.ambient)

    def stored_headers(self) -> list[Header]:
        """The model's buckets in the store, which is listed at most once in a run."""
        with self._lock:
            if self._stored is None:
                listing = self.model.store.list(self.model.plan.model_hash)
                self._stored = listing.headers
                for problem in listing.problems:
                    self.note(problem)
            for header in self._stored:
                if reason := self.model.unusable.get(header.id):
                    self.skip_stored(header, reason)
            return self._stored

    def skip_stored(self, header: Header, reason: str) -> None:
        with self._lock:
            self._stored = [other for other in self._stored or () if other.id != header.id]
            self.note(reason)

    @contextlib.contextmanager
    def remembering_misses(self, call: Call) -> Iterator[None]:
        """A block that has missed with these shapes misses at once for the rest of the run."""
        key = (id(call.block), call.signature)
        if key in self._misses:
            kind, reason = self._misses[key]
            raise kind(reason)
        try:
            yield
        except Miss as miss:
            self._misses[key] = type(miss), str(miss)
            raise

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.record.wait_seconds += time.perf_counter() - start

    def made_live(self, region: Region, header: Header, *, built: bool) -> None:
        with self._lock:
            self.record.built += built
            self.record.restored += not built
        if header.backed_because:
            self.note(
                f"{region.name} has a backed batch, so batch 1 and larger batches need a bucket each: "
                f"{header.backed_because}."
            )

    def ran_compiled(self) -> None:
        with self._lock:
            self.record.compiled_calls += 1

    def missed(self, name: str, error: Exception) -> None:
        """Counts the region's call as eager, or raises MissError."""
        if isinstance(error, Miss):
            miss = str(error)
        else:
            miss = f"an error came up on the way to its bucket ({summary(error)})"
            log.debug("Dispatch failed", exc_info=error)
        if self.settings.on_miss == "error" and (self.frozen or isinstance(error, OverLimit)):
            self.note(f"{name} stopped the job: {miss}.")
            remedy = "switch freeze off" if self.frozen else "raise max_graphs"
            raise MissError(
                f"Shape Cache has no bucket for {name}: {miss}. The job stopped because on_miss is 'error'. "
                f"Set on_miss to 'eager' to run it uncompiled, or {remedy} to build it."
            ) from None
        with self._lock:
            self.record.eager_calls += 1
            self.note(f"{name} ran eagerly: {miss}.")

    def note(self, reason: str) -> None:
        with self._lock:
            if reason not in self.record.reasons and len(self.record.reasons) < _KEPT_REASONS:
                self.record.reasons.append(reason)


def finish(runs: Iterable[Run], *, succeeded: bool, counts: bool = True) -> None:
    """Ends the runs of one job. Nodes that share a model hash and policy count the job once."""
    counted = set()
    for run in runs:
        if succeeded and counts and run.warmup and run.warmup.name not in counted:
            counted.add(run.warmup.name)
            run.warmup.count_run()
        if succeeded and not (run.record.compiled_calls or run.record.eager_calls):
            idle = "none of its blocks was called" if run.model.plan.regions else "it has no part that a graph can take"
            run.note(f"Nothing was compiled: {idle}.")
        run.record.state = "finished" if succeeded else "failed"
        log.info("%s", run.record.line(run.model.plan.model_name))
