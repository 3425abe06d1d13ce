"""Compiled against eager, from model calls that really ran both ways. Nothing here is estimated."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import asdict
from typing import Any

from .workload import Workload

FEWEST_CALLS = 3  # each way, so that the median passes over a first call that loads weights or tunes
_KEPT_CALLS = 15
_KEPT_SETUPS = 32


class Speeds:
    def __init__(self) -> None:
        self._seconds: dict[tuple[Workload, Hashable], dict[str, deque[float]]] = {}

    def add(self, workload: Workload, setup: Hashable, path: str, seconds: float) -> None:
        """Only calls with an equal `setup` are compared. `path` is "compiled" or "eager"."""
        paths = self._seconds.pop((workload, setup), {})
        paths.setdefault(path, deque(maxlen=_KEPT_CALLS)).append(seconds)
        self._seconds[workload, setup] = paths
        if len(self._seconds) > _KEPT_SETUPS:  # the oldest goes, and one with a single side before one with both
            older = list(self._seconds)[:-1]
            self._seconds.pop(min(older, key=lambda key: len(self._seconds.get(key, ()))), None)

    def clear(self) -> None:
        self._seconds.clear()

    def to_json(self) -> list[dict[str, Any]]:
        """The latest comparison for each workload."""
        found = {}
        for (workload, _), paths in self._seconds.copy().items():
            compiled, eager = (list(paths.get(path, ())) for path in ("compiled", "eager"))
            if min(len(compiled), len(eager)) >= FEWEST_CALLS:
                fast, slow = statistics.median(compiled), statistics.median(eager)
                found[workload] = {
                    "size": str(workload),
                    "workload": asdict(workload),
                    "speed": round(slow / fast, 3),
                    "compiled": {"seconds": round(fast, 6), "calls": len(compiled)},
                    "eager": {"seconds": round(slow, 6), "calls": len(eager)},
                }
        return list(found.values())
