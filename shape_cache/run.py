"""One job on one model: its settings, whether it is frozen, and the counts of what really ran."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from .background.builder import Builder
from .background.ledger import Batch
from .bucket import Header, install_of
from .call import Call
from .digest import digest
from .discovery import RegionPlan
from .errors import Frozen, Miss, MissError, NotWarm, OverLimit, Queued, summary
from .lanes import Lane, Watched
from .making import blobs_of
from .meter import Meter
from .misses import MissRecord
from .model import ModelCache, refused_by_store
from .pacing import Pace
from .record import Activity, RunRecord
from .region import Bucket, Region
from .settings import ANY_SIZE, Policy, Settings
from .store import Listing
from .trie import Step
from .warmup import Warmup

log = logging.getLogger("shape_cache")

_KEPT_REASONS = 32
_is_unrecorded = ContextVar("unrecorded", default=False)


class Run:
    def __init__(
        self, model: ModelCache, settings: Settings, builder: Builder, *, warming: bool = False, **origin: Any
    ) -> None:
        """`origin` has the fields of its record that only the host knows."""
        self.model, self.settings, self.builder = model, settings, builder
        self.began = model.ledger.now()
        self.batch: Batch | None = None  # the builds that it has queued
        self.warming = warming  # a warm-up is never frozen, and waits for its builds
        self.counts = True  # towards `warmup_runs`
        self.last_miss: str | None = None
        self.favouring = False  # in a warm-up of a favourite size, only a favourite bucket will do
        plan = model.plan
        self.record = RunRecord(plan.model_hash, plan.model_name, settings, chosen_share=plan.share, **origin)
        self.meter = Meter(self.record, model.speeds, model.paces)
        self.may_choose_eager = not warming and settings.on_miss == "eager"
        self._must_compile = False
        model.last_settings, model.used_at = settings, self.record.started_at
        self.lanes: dict[str, list[Lane]] = {}  # by the region's id
        self.watched = Watched()  # by an earlier pass, until a lane takes them
        self.named_paces: set[Pace] = set()
        self.not_unpacked: set[Hashable] = set()  # the kinds of weight that are left to the host
        self.failed_buckets: dict[Bucket, str] = {}
        self.unverified_buckets: set[Bucket] = set()  # not compared again in this run
        self.warmup: Warmup | None = None
        self._lock = threading.RLock()
        self._listings: dict[str, Listing] = {}  # by the digest of the environment
        self._misses: dict[Hashable, tuple[type[Miss], str]] = {}
        self._uncovered: dict[tuple[Region, Hashable], str] = {}
        self._miss_records: dict[Hashable, MissRecord] = {}
        self._waited_for: dict[str, int] = {}  # by the region's name: its place in the order of the waits

    @property
    def frozen(self) -> bool:
        return self.record.frozen

    def region(self, plan: RegionPlan, call: Call) -> Region:
        region = self.model.region(plan, call.ambient)
        with self._lock:
            if self.warmup is None:  # Only a call shows the device. The answer then holds for the whole run.
                self.warmup = Warmup(self.model, self.model.install_key(call.ambient), self.note)
                settings = replace(self.settings, freeze_after_warmup=False) if self.warming else self.settings
                self.record.frozen = self.warmup.begin(settings, lambda: self._first_look(region), self.awaits_builds)
        return region

    def _first_look(self, region: Region) -> list[Header]:
        with self.meter.waiting(), self.doing("restoring", region):  # perhaps from a remote
            return self.listing(region).headers

    @property
    def awaits_builds(self) -> bool:
        """Whether earlier runs have asked for buckets that this one does not get."""
        return self.model.ledger.is_waiting or bool(self.model.ledger.unseen(self.began))

    def candidates(self, region: Region, call: Call) -> list[Bucket]:
        """The buckets that cover the call, favourites first."""
        buckets = region.covering(call)
        return [bucket for bucket in buckets if bucket.header.favourite] if self.favours(region) else buckets

    def favours(self, region: Region) -> bool:
        return self.favouring and region.is_block

    def policy_for(self, region: Region) -> Policy:
        """One bucket unpacks all weights of a kind, whatever the node says of picture sizes."""
        return self.settings.policy if region.is_block else ANY_SIZE

    def builds_in_job(self, region: Region) -> bool:
        """Another quantisation costs no wait, unless the job is waiting for builds anyway."""
        waits = not self.settings.background or self.settings.on_miss == "error" or self._must_compile
        return self.warming or (waits and (region.is_block or self.record.built > 0))

    def is_first_trial(self, bucket: Bucket) -> bool:
        """Whether the bucket was built in the background and has yet to serve a real call."""
        return not bucket.hits and self.model.ledger.has_delivered(bucket.header.id)

    def warm_up_again(self) -> None:
        """The warm-up has turned out not to be done, and freeze must not keep it so."""
        self.counts = False
        if self.warmup:
            self.warmup.restart()

    def thaw(self, reason: str) -> None:
        with self._lock:
            self.record.frozen = False
            self._uncovered.clear()
            self._misses = {key: miss for key, miss in self._misses.items() if miss[0] is not Frozen}
        if self.warmup:
            self.warmup.restart()
        self.note(reason)

    def save(self, bucket: Bucket) -> None:
        """One that was built in a job."""
        bucket.unsaved = False
        try:
            assert bucket.program
            if problem := self.model.keep(bucket.header, blobs_of(bucket.program, next(iter(bucket.bindings), None))):
                self.note(problem)
        except Exception as error:
            self.note(refused_by_store(bucket.header, error))

    def compile_from_now_on(self) -> None:
        """For a job that does not fit uncompiled. It waits for its builds, or takes those that have come."""
        with self._lock:
            self._must_compile, self.began = True, self.model.ledger.now()
            self._misses.clear()
            self._listings.clear()
        self.note("The job ran out of memory uncompiled, so its step was run again, compiled.")

    def queued(self) -> Batch:
        with self._lock:
            if self.batch is None:
                self.batch, self.record.queued_builds = Batch(self.note, self._fail_build), True
            return self.batch

    def _fail_build(self, reason: str) -> None:
        """Perhaps long after the run has ended."""
        self.note(f"{reason}.")
        self.record.queued_builds = False
        for miss in self.record.misses.copy():
            if miss.detail.startswith(Queued.WORDS):
                miss.cause = reason

    def listing(self, region: Region) -> Listing:
        """The model's buckets for the region's environment. The store is asked at most once in a run."""
        install = install_of(region.key)
        with self._lock:
            listing = self._listings.get(name := digest(install))
            if listing is None:
                listing = self._listings[name] = self.model.listing(install)
                unseen = {delivery.header.id for delivery in self.model.ledger.unseen(self.began)}
                listing.headers = [header for header in listing.headers if header.id not in unseen]
                for problem in listing.problems:
                    self.note(problem)
            for header in listing.headers:
                if reason := self.model.unusable.get(header.id):
                    self.skip_stored(header, reason)
            return listing

    def skip_stored(self, header: Header, reason: str) -> None:
        with self._lock:
            for listing in self._listings.values():
                listing.headers = [other for other in listing.headers if other.id != header.id]
            self.note(reason)

    def recall_frozen_miss(self, region: Region, call: Call) -> None:
        """Shapes that no bucket of a frozen model covers miss at once, in each block of the region."""
        if self._uncovered and (reason := self._uncovered.get((region, call.signature))):
            raise Frozen(reason)

    @contextlib.contextmanager
    def remembering_misses(self, region: Region, call: Call) -> Iterator[None]:
        """A block that has missed with these shapes misses at once for the rest of the run."""
        key = (id(call.block), call.signature, self.favouring)
        if key in self._misses:
            kind, reason = self._misses[key]
            raise kind(reason)
        try:
            yield
        except Miss as miss:
            self.remember_miss(region, call, miss)
            raise

    def remember_miss(self, region: Region, call: Call, error: Exception) -> None:
        if isinstance(error, Miss):
            kind = type(error) if isinstance(error, (NotWarm, Queued)) else Miss
            self._misses[id(call.block), call.signature, self.favouring] = kind, str(error)
        if isinstance(error, Frozen) and not region.covering(call):
            self._uncovered[region, call.signature] = str(error)

    @contextlib.contextmanager
    def doing(self, phase: str, region: Region) -> Iterator[None]:
        """Shows what the job is waiting for."""
        with self._lock:
            number = self._waited_for.setdefault(region.name, len(self._waited_for) + 1)
            activity = self.record.activity = Activity(
                phase, region.name, number, max(len(self.model.plan.regions), number)
            )
        if phase == "building":
            log.info("Shape Cache is building %s (%d of %d).", region.name, number, activity.regions)
        try:
            yield
        finally:
            if self.record.activity is activity:  # else another thread's wait is shown
                self.record.activity = None

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """The host's, entered only once however this is nested."""
        with contextlib.nullcontext() if _is_unrecorded.get() else self.model.host.unrecorded():
            token = _is_unrecorded.set(True)
            try:
                yield
            finally:
                _is_unrecorded.reset(token)

    def made_live(self, region: Region, header: Header, *, built: bool) -> None:
        with self._lock:
            self.record.built += built
            self.record.restored += not built
        if header.backed_because:
            self.note(
                f"{region.name} has a backed batch, so batch 1 and larger batches need a bucket each: "
                f"{header.backed_because}."
            )

    def built_again(self, region: Region, call: Call, why: str, steps: Sequence[Step]) -> None:
        """Before the new bucket joins the region."""
        self.note(f"{region.name} was built again: {why}.")
        if record := self._count_miss(region.name, "built", why):
            record.explain(region, call, self.model.policy, self.meter.workload, None)
            record.draw_tree(region, call, steps)

    def missed(self, name: str, error: Exception, region: Region | None, call: Call | None) -> None:
        """Counts the region's call as eager, or raises MissError."""
        if isinstance(error, Miss):
            miss = str(error)
        else:
            miss = f"an error came up on the way to its bucket ({summary(error)})"
            log.debug("Dispatch failed", exc_info=error)
        stops = self.settings.on_miss == "error" and not self.warming and (self.frozen or isinstance(error, OverLimit))
        record = self._count_miss(name, "stopped" if stops else "eager", miss)
        if record and region and call and isinstance(error, (NotWarm, Queued)):
            try:
                record.explain(region, call, self.model.policy, self.meter.workload, error)
                record.draw_tree(region, call, error.steps if isinstance(error, NotWarm) else None)
            except Exception:  # the job finishes, if with a plainer record
                log.debug("A miss could not be explained", exc_info=True)
        if stops:
            self.note(f"{name} stopped the job: {miss}.")
            remedy = "switch freeze off" if self.frozen else "raise max_graphs"
            raise MissError(
                f"Shape Cache has no bucket for {name}: {miss}. The job stopped because on_miss is 'error'. "
                f"Set on_miss to 'eager' to run it uncompiled, or {remedy} to build it."
            ) from None
        self.meter.count_eager()
        if isinstance(error, Queued) and (step := self.meter.current()):
            step.was_eager_by_choice = True
        self.last_miss = f"{name} ran eagerly: {miss}"
        self.note(f"{self.last_miss}.")

    def _count_miss(self, name: str, outcome: str, detail: str) -> MissRecord | None:
        """The miss's record, if this call is the first like it."""
        workload = self.meter.workload
        with self._lock:
            record = self._miss_records.get((name, outcome, detail, workload))
            if record is None and len(self._miss_records) < _KEPT_REASONS:
                record = MissRecord(name, outcome, str(workload) if workload else None, detail, cause=detail)
                self._miss_records[name, outcome, detail, workload] = record
                self.record.misses.append(record)
            if record:
                record.calls += 1
        return record if record and record.calls == 1 else None

    def note(self, reason: str) -> None:
        with self._lock:
            if reason not in self.record.reasons and len(self.record.reasons) < _KEPT_REASONS:
                self.record.reasons.append(reason)


def finish(runs: Iterable[Run], *, succeeded: bool, counts: bool = True) -> None:
    """Ends the runs of one job. Nodes that share a model hash and policy count the job once."""
    counted = set()
    for run in sorted(runs, key=lambda run: run.batch is None):
        count_run = None
        if succeeded and counts and run.counts and run.warmup and run.warmup.name not in counted:
            counted.add(run.warmup.name)
            count_run = run.warmup.count_run
        if run.batch:
            run.model.ledger.close(run.batch, count_run)
        elif count_run and not run.model.ledger.is_waiting:  # or a restart could freeze half a model
            count_run()
        if succeeded and not (run.record.compiled_calls or run.record.eager_calls):
            idle = "none of its blocks was called" if run.model.plan.regions else "it has no part that a graph can take"
            run.note(f"Nothing was compiled: {idle}.")
        run.lanes.clear()
        run.meter.read_clocks()
        for bucket in () if succeeded else run.model.live_buckets():
            if bucket.unsaved and bucket not in run.failed_buckets:  # the job ended between its build and its use
                run.save(bucket)
        run.model.store_refused()
        run.model.save_notes()
        run.record.state = "finished" if succeeded else "failed"
        log.info("%s", run.record.line())
