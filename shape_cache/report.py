"""The recent runs, and the report that the status route and `handle.report()` give."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from .model import ModelCache
from .record import RunRecord

KEPT_RUNS = 200


class Report:
    def __init__(self) -> None:
        self._runs: deque[RunRecord] = deque(maxlen=KEPT_RUNS)

    def add(self, record: RunRecord) -> None:
        self._runs.append(record)

    def runs(self) -> list[RunRecord]:
        """Oldest first."""
        return list(self._runs.copy())

    def to_json(self, models: Iterable[ModelCache]) -> dict[str, Any]:
        return {"models": [model.describe() for model in models], "runs": [run.to_json() for run in self.runs()]}
