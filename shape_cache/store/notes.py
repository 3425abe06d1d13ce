"""What the store remembers about a model besides its buckets. It may be lost or stale."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

_KEPT_LABELS = 100
_KEPT_TIMINGS = 512
_KEPT_BUCKETS = 256
_KEPT_SPEEDS = 8
_KEPT_BUILD_TIMES = 8


@dataclass
class Notes:
    architecture: str = ""
    part: str = ""  # "model", "vae" or "control_net": one checkpoint may hold several
    labels: list[str] = field(default_factory=list)  # file names, the latest last
    used_at: float = 0.0
    hits: dict[str, int] = field(default_factory=dict)  # by bucket id
    regions: dict[str, int] = field(default_factory=dict)  # by scope: how many its jobs have called
    timings: dict[str, list[Any]] = field(default_factory=dict)  # verdicts as in `pacing`, the latest last
    # By id, the digest of a bucket's key and its conditions. They outlast it, so that its loss can be told.
    built: dict[str, list[Any]] = field(default_factory=dict)
    doubted: list[str] = field(default_factory=list)  # the ids of buckets that failed verification on some machine
    in_job: dict[str, str] = field(default_factory=dict)  # by the digest of a region's key, why no worker can build it
    # By that digest and one of a call's circumstances: why its trace failed, and the places, as [file, line, callee].
    obstructions: dict[str, list[Any]] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)  # the digests of the keys of buckets that someone has removed
    built_at: float = 0.0
    build_seconds: list[float] = field(default_factory=list)  # of its latest builds
    speeds: dict[str, list[Any]] = field(default_factory=dict)  # by size, as `Measured` in `tally`, the latest last
    # Of all its jobs, the seconds that they have saved (likely, least and most), and those that they have waited.
    totals: list[float] = field(default_factory=lambda: [0.0] * 4)

    @classmethod
    def from_json(cls, data: Any) -> Notes:
        """Takes what is well-formed, and leaves the rest."""
        notes = cls()
        for name, empty in vars(cls()).items():
            if isinstance(data, dict) and type(data.get(name)) is type(empty):
                setattr(notes, name, data[name])
        notes.labels = [label for label in notes.labels if isinstance(label, str)]
        notes.hits, notes.regions = (
            {name: count for name, count in counts.items() if type(count) is int and count >= 0}
            for counts in (notes.hits, notes.regions)
        )
        notes.timings = {name: values for name, values in notes.timings.items() if _is_verdict(values)}
        notes.built = {id: item for id, item in notes.built.items() if _has_types(item, str, list)}
        notes.doubted = [id for id in notes.doubted if isinstance(id, str)]
        notes.in_job = {name: why for name, why in notes.in_job.items() if isinstance(why, str)}
        notes.obstructions = {name: item for name, item in notes.obstructions.items() if _is_obstruction(item)}
        notes.used_at, notes.built_at = (at if 0 <= at < 2**40 else 0.0 for at in (notes.used_at, notes.built_at))
        notes.removed = [key for key in notes.removed if isinstance(key, str)]
        notes.build_seconds = [it for it in notes.build_seconds if _are_seconds(it) and it >= 0]
        notes.speeds = {size: item for size, item in notes.speeds.items() if _is_speed(item)}
        notes.totals = notes.totals if len(notes.totals) == 4 and _are_seconds(*notes.totals) else cls().totals
        return notes

    def add(self, newer: Notes) -> None:
        self.architecture, self.part = newer.architecture, newer.part
        self.labels = [*(label for label in self.labels if label not in newer.labels), *newer.labels][-_KEPT_LABELS:]
        self.used_at, self.built_at = max(self.used_at, newer.used_at), max(self.built_at, newer.built_at)
        self.build_seconds = [*self.build_seconds, *newer.build_seconds][-_KEPT_BUILD_TIMES:]
        self.speeds = _latest(self.speeds, newer.speeds, _KEPT_SPEEDS)
        self.totals = [one + other for one, other in zip(self.totals, newer.totals, strict=True)]
        latest = sorted((self.timings | newer.timings).items(), key=lambda item: item[1][4])
        self.timings = dict(latest[-_KEPT_TIMINGS:])
        for scope, count in newer.regions.items():
            self.regions[scope] = max(self.regions.get(scope, 0), count)
        for id, count in newer.hits.items():
            self.hits[id] = self.hits.get(id, 0) + count
        self.built = _latest(self.built, newer.built, _KEPT_BUCKETS)
        self.removed = [key for key in self.removed if key not in (item[0] for item in newer.built.values())]
        self.obstructions = _latest(self.obstructions, newer.obstructions, _KEPT_BUCKETS)
        self.doubted = list(dict.fromkeys([*self.doubted, *newer.doubted]))[-_KEPT_BUCKETS:]

    def forget(self, id: str) -> bool:
        """For a bucket that someone has removed. Whether they knew it."""
        hits, built = self.hits.pop(id, None), self.built.pop(id, None)
        self.removed = [*self.removed, *(built or ())[:1]][-_KEPT_BUCKETS:]
        return bool(hits or built)


def _latest(older: dict[str, Any], newer: dict[str, Any], count: int) -> dict[str, Any]:
    return dict([*(item for item in older.items() if item[0] not in newer), *newer.items()][-count:])


def _are_seconds(*values: Any) -> bool:
    return all(type(value) is float and abs(value) < 2**32 for value in values)


def _is_speed(item: Any) -> bool:
    if not _has_types(item, str, dict, int, int, float, float, float, float, str):
        return False
    return _are_seconds(*item[4:8]) and item[2] > 0 and item[4] > 0


def _has_types(values: Any, *types: type) -> bool:
    return isinstance(values, list) and tuple(map(type, values)) == types


def _is_obstruction(item: Any) -> bool:
    return _has_types(item, str, list) and all(_has_types(place, str, int, str) for place in item[1])


def _is_verdict(values: Any) -> bool:
    if not _has_types(values, float, float, int, bool, float, float, float, int):
        return False
    return all(0 < value < 2**62 for value in values[:5] if type(value) is not bool) and _are_seconds(*values[5:7])
