"""One job on one model: what it may build, and whether it counts towards the freeze."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from ..blocks.call import Call
from ..blocks.discovery import RegionPlan
from ..buckets.header import Header
from ..builds.builder import Builder
from ..cache.freeze import RunCount
from ..cache.ledger import Batch
from ..cache.model import ModelCache
from ..cache.region import Bucket, Region
from ..cache.store_view import StoreView
from ..errors import Frozen, Miss
from ..kernels.packed import Unpacker
from ..reporting.meter import Meter
from ..reporting.miss_log import MissLog
from ..reporting.misses import MissRecord
from ..reporting.record import RunRecord
from ..settings import ANY_SIZE, Policy
from ..warm_list import Entry
from .lanes import Lane, Watched
from .setbacks import Setbacks

log = logging.getLogger("shape_cache")


class Run:
    def __init__(
        self, model: ModelCache, record: RunRecord, builder: Builder, unpack: Callable[..., Any], *, warming: bool
    ) -> None:
        """`unpack` is an `Unpacker` that takes the run first. A warm-up is never frozen, and waits for its builds."""
        self.model, self.record, self.builder, self.warming = model, record, builder, warming
        self.settings, self._unpack = record.settings, unpack
        self.meter = Meter(record, model)
        self.misses = MissLog(record, self.meter, may_stop=self.settings.on_miss == "error" and not warming)
        self.store = StoreView(model, record.note)
        self.setbacks = Setbacks()
        self.lanes: dict[str, list[Lane]] = {}  # by the region's id
        self.arounds: dict[Hashable, Any] = {}  # by block and kind of call, those that run in pieces
        self.objections: dict[Hashable, Miss | None] = {}  # what its host has found against blocks in this pass
        self.declined: dict[Hashable, MissRecord | None] = {}  # by block, case and place, calls that are faster eagerly
        self.watched = Watched()  # by an earlier pass, until a lane takes them
        self.may_choose_eager = not warming and self.settings.on_miss == "eager"
        self.counts = True  # towards `warmup_runs`
        self._batch: Batch | None = None  # the builds that it has queued
        self._count: RunCount | None = None
        self._must_compile = self._wants_favourites = False
        self._lock = threading.RLock()
        model.last_settings, model.used_at = self.settings, record.started_at

    @property
    def frozen(self) -> bool:
        return self.record.frozen

    @property
    def unpack(self) -> Unpacker:
        return functools.partial(self._unpack, self)

    def region(self, plan: RegionPlan, call: Call) -> Region:
        region = self.model.region(plan, call.ambient)

        def stored() -> list[Header]:
            with self.meter.waiting(), self.meter.doing("restoring", region):  # perhaps from a remote
                return self.store.listing(region).headers

        with self._lock:
            if self._count is None:  # Only a call shows the device. The answer then holds for the whole run.
                self._count = RunCount(self.model, self.model.install_key(call.ambient), self.record.note)
                settings = replace(self.settings, freeze_after_warmup=False) if self.warming else self.settings
                self.record.frozen = self._count.begin(settings, stored, self.store.awaits_builds)
        return region

    def turn_to(self, entry: Entry) -> None:
        """In a warm-up."""
        self._wants_favourites, self.misses.last = entry.favourite, None
        self.setbacks.forget_misses()

    def favours(self, region: Region) -> bool:
        """Whether only a favourite bucket will do."""
        return self._wants_favourites and region.is_block

    def candidates(self, region: Region, call: Call) -> list[Bucket]:
        """The buckets that cover the call, favourites first."""
        buckets = region.covering(call)
        return [bucket for bucket in buckets if bucket.header.favourite] if self.favours(region) else buckets

    def policy_for(self, region: Region) -> Policy:
        """One bucket unpacks all weights of a kind, whatever the node says of picture sizes."""
        return self.settings.policy if region.is_block else ANY_SIZE

    def waits_for(self, region: Region) -> bool:
        """Another quantisation costs no wait, unless the job is waiting for builds anyway."""
        waits = not self.settings.background or self.settings.on_miss == "error" or self._must_compile
        return self.warming or (waits and (region.is_block or self.record.built > 0))

    def queued(self) -> Batch:
        with self._lock:
            if self._batch is None:
                self._batch = Batch(self.record.note, self.misses.build_failed, self.misses.builds_ended)
                self.record.queued_builds = True
            return self._batch

    def warm_up_again(self) -> None:
        """The warm-up has turned out not to be done, and freeze must not keep it so."""
        self.counts = False
        if self._count:
            self._count.restart()

    def thaw(self, reason: str) -> None:
        self.record.frozen = False
        self.setbacks.forget_misses(Frozen)
        if self._count:
            self._count.restart()
        self.record.note(reason)

    def compile_from_now_on(self) -> None:
        """For a job that does not fit uncompiled. It waits for its builds, or takes those that have come."""
        self._must_compile = True
        self.declined.clear()
        self.store.catch_up()
        self.setbacks.forget_misses()
        self.record.note("The job ran out of memory uncompiled, so its step was run again, compiled.")

    def release_blocks(self) -> None:
        """Forgets all that holds a block."""
        for table in (self.lanes, self.arounds, self.objections, self.declined):
            table.clear()

    def end(self, *, succeeded: bool, counted: set[Hashable]) -> None:
        """`counted` is shared by a job's runs: nodes with the same model hash and policy count it once."""
        count_run, record = None, self.record
        if succeeded and self.counts and self._count and self._count.name not in counted:
            counted.add(self._count.name)
            count_run = self._count.count_run
        if self._batch:
            self.model.ledger.close(self._batch, count_run)
        elif count_run and not self.model.ledger.is_waiting:  # or a restart could freeze half a model
            count_run()
        if succeeded and not (record.compiled_calls or record.eager_calls):
            idle = (
                "none of its blocks was called" if self.model.plan.regions else "it has no part that a graph can take"
            )
            record.note(f"Nothing was compiled: {idle}.")
        self.release_blocks()
        self.meter.read_clocks()
        for bucket in () if succeeded else self.model.live_buckets():
            if bucket.unsaved and bucket not in self.setbacks.failed_buckets:  # it ended between a build and its use
                self.store.save(bucket)
        self.model.store_refused()
        self.model.tally.add(self.meter.measured(), record.label, record.wait_seconds)
        self.model.save_notes()
        record.state = "finished" if succeeded else "failed"
        log.info("%s", record.line())

    @property
    def has_queued(self) -> bool:
        return self._batch is not None
