"""Compiled against eager, from model calls that really ran both ways. Nothing here is estimated."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import asdict
from typing import Any

from ..buckets.workload import Workload
from ..util.recent import Recent

FEWEST_CALLS = 3  # each way, so that the median passes over a first call that loads weights or tunes
_KEPT_CALLS = 15
_KEPT_SETUPS = 32
_Setup = tuple[Workload, Hashable]


class Speeds:
    def __init__(self) -> None:
        self._one_way: Recent[_Setup, dict[str, deque[float]]] = Recent(_KEPT_SETUPS)
        self._both_ways: Recent[_Setup, dict[str, deque[float]]] = Recent(_KEPT_SETUPS)

    def add(self, workload: Workload, setup: Hashable, path: str, seconds: float) -> None:
        """Only calls with an equal `setup` are compared. `path` is "compiled" or "eager"."""
        paths = self._both_ways.get((workload, setup)) or self._one_way.get((workload, setup), {})
        paths.setdefault(path, deque(maxlen=_KEPT_CALLS)).append(seconds)
        (self._both_ways if len(paths) > 1 else self._one_way)[workload, setup] = paths

    def to_json(self) -> list[dict[str, Any]]:
        """The latest comparison for each workload."""
        found = {}
        for (workload, _), paths in self._both_ways.snapshot().items():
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
