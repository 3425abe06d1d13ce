"""Everything that is warm for one model hash and policy. It holds no module and no weight."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ..blocks.discovery import Plan, RegionPlan
from ..blocks.host import Host
from ..blocks.probing import Observation
from ..buckets.header import Header, Key, install_of
from ..compiler import Binding
from ..compiler.environment import Ambient, for_threads
from ..compiler.packages import package_changes
from ..errors import Obstacles, Obstructed, Place, summary
from ..settings import Policy, Settings
from ..store import FORMAT, Blobs, Listing, Store, UnreadableBucket
from ..store.notes import Notes
from ..timing.forecast import Forecast
from ..timing.pacing import Paces
from ..util.digest import digest
from ..util.recent import Recent
from .ledger import Ledger
from .region import Bucket, Region
from .tally import Tally

_KEPT_OBSERVATIONS = 16


def refused_by_store(header: Header, error: Exception) -> str:
    return f"The store did not take the build of {header.region_name}, so a restart will lose it ({summary(error)})."


class ModelCache:
    def __init__(self, plan: Plan, policy: Policy, host: Host, store: Store, part: str = "model") -> None:
        self.plan, self.policy, self.host, self.store, self.part = plan, policy, host, store, part
        self.labels: set[str] = set()  # file names seen with this hash
        self.tally = Tally()
        self.paces = self._new_paces()
        self.last_settings: Settings | None = None  # of its latest run, if there was one since it was removed
        self.used_at = 0.0
        self._saving = threading.Lock()
        self.ledger = Ledger()
        self.observations: Recent[Hashable, Observation] = Recent(_KEPT_OBSERVATIONS)  # by the form of a call
        self._unstored: dict[str, tuple[Header, Blobs]] = {}  # builds that the store has refused so far
        self._regions: dict[tuple[str, Ambient], Region] = {}
        self._install_keys: dict[Ambient, Key] = {}

    def install_key(self, ambient: Ambient) -> Key:
        """The part of the key that all regions share and that no job changes."""
        if ambient not in self._install_keys:
            self._install_keys[ambient] = {
                "format": str(FORMAT),
                "model": self.plan.model_hash,
                **self.policy.ingredients(),
                **ambient.machine(),
                **self.code_key(),
            }
        return self._install_keys[ambient]

    def code_key(self) -> Key:
        return {**self.host.ingredients(), "the blocks' code": self.plan.code_hash}

    def ambients(self) -> list[Ambient]:
        return list(self._install_keys)

    def region(self, plan: RegionPlan, ambient: Ambient) -> Region:
        region = self._regions.get((plan.id, ambient))
        if region is None:
            key = {**self.install_key(ambient), "region": plan.id, **ambient.state()}
            region = Region(plan.name, key, ambient.threads, is_block=plan.is_block)
            for name, (reason, places) in self.store.read_notes(self.plan.model_hash).obstructions.items():
                if name.startswith(digest(key)):
                    obstacles = Obstacles(places=frozenset(Place(*place) for place in places))
                    region.state.obstructions[name.removeprefix(digest(key))] = Obstructed(reason, obstacles)
            region = self._regions.setdefault((plan.id, ambient), region)
        return region

    @property
    def unusable(self) -> dict[str, str]:
        """As in `BuildState`, for all regions."""
        return {id: why for region in list(self._regions.values()) for id, why in region.state.unusable.copy().items()}

    def has(self, region: Region) -> bool:
        return region in list(self._regions.values())

    def listing(self, install: Key) -> Listing:
        """Without the buckets whose custom ops have changed."""
        listing, fixed = self.store.lookup(install), for_threads(install, torch.get_num_threads())
        if fixed in map(install_of, listing.other_keys):
            listing.headers += self.store.lookup(fixed).headers
        unstored = [header for header, _ in list(self._unstored.values()) if install_of(header.key) == install]
        headers, listing.headers = {header.id: header for header in (*listing.headers, *unstored)}, []
        for header in headers.values():
            if changes := package_changes(header):
                listing.outdated[header.key["region"]] = changes
            else:
                listing.headers.append(header)
        return listing

    def read(self, header: Header) -> Blobs:
        unstored = self._unstored.get(header.id)
        return unstored[1] if unstored else self.store.read(header)

    def keep(self, header: Header, blobs: Blobs) -> str | None:
        """Stores a bucket. Gives a reason if it stays in memory instead."""
        try:
            self.store.write(header, blobs)
        except OSError as error:
            self._unstored[header.id] = header, blobs
            return refused_by_store(header, error)
        self.save_notes(built=header)
        with self._changing_notes() as notes:
            notes.built_at = time.time()
            notes.build_seconds += [float(header.build_seconds)] * (header.is_block and not header.favourite)
        vars(self).pop("forecast", None)
        return None

    @functools.cached_property
    def forecast(self) -> Forecast:
        return Forecast.after(self.store.read_notes(self.plan.model_hash).build_seconds)

    def add_binding(self, header: Header, binding: Binding) -> None:
        """Where the store cannot take it, the next process only has to trace again."""
        with contextlib.suppress(OSError, UnreadableBucket):
            blobs = self.read(header)
            if (more := binding.added_to(blobs)) is not blobs:
                self.store.write(header, more)

    def store_refused(self) -> None:
        """Tries again, since a disk that was full or a file that was locked may be so no longer."""
        with contextlib.suppress(OSError):
            for id, (header, blobs) in list(self._unstored.items()):
                self.store.write(header, blobs)
                self._unstored.pop(id, None)

    def retire(self, region: Region, header: Header, reason: str) -> None:
        """In this process only. The fault may be this machine's, so the file, its pin and the remote's copy stay."""
        region.state.unusable[header.id] = reason
        self._unstored.pop(header.id, None)
        self._doubted.add(header.id)
        if self.store.list(self.plan.model_hash, [header.id]).headers:
            self.save_notes(built=header)

    def doubts(self, header: Header) -> bool:
        """Whether it has failed verification anywhere, and so is verified whatever the node says."""
        return header.id in self._doubted

    @functools.cached_property
    def _doubted(self) -> set[str]:
        return set(self.store.read_notes(self.plan.model_hash).doubted)

    def leave_build(self, region: Region, why: str) -> None:
        """To a job, which may be another process's: a script ends after its only one."""
        region.state.in_job_because = why
        with self._changing_notes() as notes:
            notes.in_job[digest(region.key)] = why

    def take_left_build(self, region: Region) -> None:
        if why := self.store.read_notes(self.plan.model_hash).in_job.get(digest(region.key)):
            region.state.in_job_because = why
            with self._changing_notes() as notes:
                notes.in_job.pop(digest(region.key), None)

    @contextlib.contextmanager
    def _changing_notes(self) -> Iterator[Notes]:
        with self._saving:
            yield (notes := self.store.read_notes(self.plan.model_hash))
            with contextlib.suppress(OSError):
                self.store.write_notes(self.plan.model_hash, notes)

    def live_buckets(self) -> list[Bucket]:
        return [bucket for region in list(self._regions.values()) for bucket in region.buckets if bucket.program]

    def forget(self, id: str) -> bool:
        """Drops a bucket from this process. Whether it was live."""
        live = any(bucket.header.id == id for bucket in self.live_buckets())
        self._unstored.pop(id, None)
        for region in list(self._regions.values()):
            region.state.unusable.pop(id, None)
            for bucket in region.buckets:
                if bucket.header.id == id:
                    region.drop(bucket)
        return live

    def forget_all(self) -> None:
        """The next run starts as the first did."""
        self._regions, self._unstored, self.last_settings = {}, {}, None
        self.tally, self.paces = Tally(), self._new_paces()

    def _new_paces(self) -> Paces:
        store, model_hash = self.store, self.plan.model_hash
        return Paces(lambda: store.read_notes(model_hash).timings)

    def unsaved_notes(self, *, for_good: bool = False) -> Notes:
        hits: Counter[str] = Counter()
        for bucket in self.live_buckets():  # one may be live on several GPUs
            hits[bucket.header.id] += bucket.hits - bucket.saved_hits
        blocks = (region for region in list(self._regions.values()) if region.is_block)
        wanted = {region.key["region"] for region in blocks if region.buckets or not region.state.is_split}
        regions = {self.policy.scope: len(wanted)}
        notes = Notes(
            self.plan.model_name,
            self.part,
            sorted(self.labels.copy()),
            self.used_at,
            dict(hits),
            regions,
            self.paces.to_json(),
        )
        self.tally.write_into(notes, for_good=for_good)
        return notes

    def save_notes(self, *, built: Header | None = None) -> None:
        """Also after a job that has only missed, so that its file is known to belong to this model."""
        if (buckets := self.live_buckets()) or built or self.store.entries(self.plan.model_hash):
            with self._changing_notes() as notes:
                used = [bucket.header for bucket in buckets if bucket.hits > bucket.saved_hits]
                for header in used:
                    self.store.touch(header)
                newer = self.unsaved_notes(for_good=True)
                known = [*used, *filter(None, [built])]
                newer.built = {header.id: [digest(header.key), header.coverage.conditions] for header in known}
                newer.doubted = [built.id] if built and built.id in self.unusable else []
                newer.obstructions = {
                    digest(region.key) + name: [str(cause), sorted(map(list, cause.obstacles.places))]
                    for region in list(self._regions.values())
                    for name, cause in region.state.obstructions.items()
                }
                notes.add(newer)
                for bucket in buckets:
                    bucket.saved_hits = bucket.hits

    def describe(self) -> dict[str, Any]:
        return {
            "model_hash": self.plan.model_hash,
            "architecture": self.plan.model_name,
            "labels": sorted(self.labels.copy()),
            "policy": vars(self.policy).copy(),
            "regions": [{"name": plan.name, "blocks": len(plan.paths)} for plan in self.plan.regions],
            "buckets": [
                {
                    "id": bucket.header.id,
                    "region": region.name,
                    "live": bucket.program is not None,
                    "verified": bool(bucket.verified),
                    "hits": bucket.hits,
                    "build_seconds": bucket.header.build_seconds,
                    "traced_at": bucket.header.coverage.example.sizes.copy(),
                }
                for region in list(self._regions.values())
                for bucket in region.buckets
            ],
        }
