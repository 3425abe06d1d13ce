"""Every model that the store holds or this process has run, as a user is shown it; and their removal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..buckets.extent import extent
from ..buckets.header import Header, Key, install_of, key_changes
from ..cache.freeze import is_frozen
from ..cache.model import ModelCache
from ..cache.region import Bucket
from ..cache.tally import gains_in
from ..compiler.packages import package_changes
from ..settings import Policy
from ..store import Store
from ..store.paths import StoredFile
from ..util.digest import digest

LISTED_BUCKETS = 300  # the latest in use. Each takes milliseconds to describe, and a row on the page


class Catalogue:
    def __init__(self, store: Store, caches: Sequence[ModelCache], machines: Sequence[Key] = ()) -> None:
        """`machines` are the key ingredients under which this install runs, one set for each of its devices."""
        self._store, self._caches, self._machines = store, caches, machines

    def models(self) -> list[dict[str, Any]]:
        """The one that was used last comes first."""
        hashes = {*self._store.models(), *(cache.plan.model_hash for cache in self._caches if cache.last_settings)}
        files: dict[str, list[StoredFile]] = {model_hash: [] for model_hash in sorted(hashes)}
        entries = sorted(self._store.entries(), key=lambda entry: -entry.used_at)
        for entry in entries:
            files.setdefault(entry.model, []).append(entry)
        unlisted = {entry.id for entry in entries[LISTED_BUCKETS:]}
        models = (self._model(model_hash, members, unlisted) for model_hash, members in files.items())
        return sorted(models, key=lambda model: -(model["used_at"] or 0))

    def remove_model(self, model_hash: str) -> bool:
        """Whether there was such a model. No run of it may be under way. Raises OSError."""
        found = self._store.remove_model(model_hash)
        for cache in self._caches_of(model_hash):
            found |= cache.last_settings is not None
            cache.forget_all()
        return found

    def remove_bucket(self, model_hash: str, id: str) -> bool:
        """As `remove_model`. The bucket leaves this process too, or jobs would go on using it."""
        found = self._store.remove_bucket(model_hash, id)
        for cache in self._caches_of(model_hash):
            found |= cache.forget(id)
        return found

    def _caches_of(self, model_hash: str) -> list[ModelCache]:
        return [cache for cache in self._caches if cache.plan.model_hash == model_hash]

    def _model(self, model_hash: str, entries: list[StoredFile], unlisted: set[str]) -> dict[str, Any]:
        files = {entry.id: entry for entry in entries}
        caches = sorted(self._caches_of(model_hash), key=lambda cache: cache.used_at)
        listed = files.keys() - unlisted if files.keys() & unlisted else None  # None: renamed files are reported too
        listing, notes = self._store.list(model_hash, listed), self._store.read_notes(model_hash)
        for cache in caches:
            notes.add(cache.unsaved_notes())
        live = {bucket.header.id: bucket for cache in caches for bucket in cache.live_buckets()}
        headers = {header.id: header for header in (*listing.headers, *(bucket.header for bucket in live.values()))}
        groups: dict[Policy, list[Header]] = {cache.policy: [] for cache in caches if cache.last_settings}
        for header in headers.values():
            groups.setdefault(Policy.of_key(header.key), []).append(header)

        policies = {}
        for policy, members in groups.items():
            obstacles = {header.id: self._obstacle(header, caches) for header in members}
            buckets = [
                _bucket(header, live.get(header.id), obstacles[header.id])
                | {"hits": notes.hits.get(header.id, 0), "bytes": None, "pinned": False}
                | ({"bytes": file.bytes, "pinned": file.pinned} if (file := files.get(header.id)) else {})
                for header in members
            ]
            usable = [header for header in members if header.is_block and not obstacles[header.id]]
            built = {header.key["region"] for header in usable}
            policies[policy] = {
                "policy": asdict(policy),
                "warm": bool(usable),
                "unbuilt_regions": max(notes.regions.get(policy.scope, 0) - len(built), 0),
                "runs": self._store.read_runs(model_hash, digest(install_of(usable[0].key))) if usable else 0,
                "buckets": sorted(buckets, key=lambda bucket: (bucket["covers"], bucket["region"])),
            }
        frozen = None
        if last := next((cache.last_settings for cache in reversed(caches) if cache.last_settings), None):
            entry: dict[str, Any] = policies.get(last.policy, {"warm": False, "runs": 0})
            frozen = is_frozen(last, warm=entry["warm"], runs=entry["runs"])
        return {
            "model_hash": model_hash,
            "architecture": notes.architecture or None,
            "part": notes.part or None,
            "labels": notes.labels,
            "used_at": round(notes.used_at, 3) or None,
            "bytes": sum(entry.bytes for entry in entries),
            "unlisted_buckets": len(files.keys() & unlisted - headers.keys()),
            "frozen": frozen,
            "policies": list(policies.values()),
            "built_at": round(notes.built_at, 3) or None,
            **gains_in(notes, measures=self._store.config.measure),
            "problems": listing.problems,
        }

    def _obstacle(self, header: Header, caches: list[ModelCache]) -> str | None:
        """Why this install cannot use the bucket. An edit to the blocks' code shows only once the model is loaded."""
        if reason := next(filter(None, (cache.unusable.get(header.id) for cache in caches)), None):
            return reason
        machines = [*self._machines, *(ambient.machine() for cache in caches for ambient in cache.ambients())]
        scope = Policy.of_key(header.key).scope  # it decides which code is the blocks'
        alike = [cache for cache in caches if cache.policy.scope == scope]
        keys = [machine | cache.code_key() for machine in machines for cache in alike[-1:]] or machines
        changes = (key_changes({name: header.key[name] for name in key if name in header.key}, key) for key in keys)
        nearest: list[str] = min(changes, key=len, default=[])
        nearest = nearest or (package_changes(header) if caches else [])
        return f"It was built for another setup: {', and '.join(nearest)}." if nearest else None


def _bucket(header: Header, live: Bucket | None, obstacle: str | None) -> dict[str, Any]:
    return {
        "id": header.id,
        "region": header.region_name,
        **extent(header),
        "built_for": header.built_for and asdict(header.built_for),
        "build_seconds": header.build_seconds,
        "favourite": header.favourite,
        "live": live is not None,
        "unusable": obstacle,
    }
