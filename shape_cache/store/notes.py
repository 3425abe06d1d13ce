"""What the store remembers about a model besides its buckets. It may be lost or stale."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

_KEPT_LABELS = 100
_KEPT_TIMINGS = 512
_KEPT_BUCKETS = 256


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
        notes.used_at = notes.used_at if 0 <= notes.used_at < 2**40 else 0.0
        return notes

    def add(self, newer: Notes) -> None:
        self.architecture, self.part = newer.architecture, newer.part
        self.labels = [*(label for label in self.labels if label not in newer.labels), *newer.labels][-_KEPT_LABELS:]
        self.used_at = max(self.used_at, newer.used_at)
        latest = sorted((self.timings | newer.timings).items(), key=lambda item: item[1][-1])
        self.timings = dict(latest[-_KEPT_TIMINGS:])
        for scope, count in newer.regions.items():
            self.regions[scope] = max(self.regions.get(scope, 0), count)
        for id, count in newer.hits.items():
            self.hits[id] = self.hits.get(id, 0) + count
        older = {id: item for id, item in self.built.items() if id not in newer.built}
        self.built = dict([*older.items(), *newer.built.items()][-_KEPT_BUCKETS:])
        self.obstructions = dict([*(self.obstructions | newer.obstructions).items()][-_KEPT_BUCKETS:])
        self.doubted = list(dict.fromkeys([*self.doubted, *newer.doubted]))[-_KEPT_BUCKETS:]

    def forget(self, id: str) -> bool:
        """For a bucket that someone has removed. Whether they knew it."""
        return any([self.hits.pop(id, None), self.built.pop(id, None)])


def _has_types(values: Any, *types: type) -> bool:
    return isinstance(values, list) and tuple(map(type, values)) == types


def _is_obstruction(item: Any) -> bool:
    return _has_types(item, str, list) and all(_has_types(place, str, int, str) for place in item[1])


def _is_verdict(values: Any) -> bool:
    if not _has_types(values, float, float, int, bool, float):
        return False
    return all(0 < value < 2**62 for value in values if type(value) is not bool)
