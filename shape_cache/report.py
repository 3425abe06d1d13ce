"""The record of each run, and the report that the status route and `handle.report()` give."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .model import ModelCache

KEPT_RUNS = 200


@dataclass
class RunRecord:
    model_hash: str
    prompt_id: str | None = None
    node_id: str | None = None
    state: str = "running"  # then "finished" or "failed"
    frozen: bool = False
    built: int = 0
    restored: int = 0
    compiled_calls: int = 0
    eager_calls: int = 0
    wait_seconds: float = 0.0
    reasons: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "wait_seconds": round(self.wait_seconds, 3), "reasons": list(self.reasons)}

    def line(self, model_name: str) -> str:
        node = f"node {self.node_id}, " if self.node_id else ""
        flags = (", frozen" if self.frozen else "") + (", failed" if self.state == "failed" else "")
        counts = (
            f"{self.compiled_calls} calls compiled, {self.eager_calls} eager; "
            f"{self.built} built, {self.restored} restored; waited {self.wait_seconds:.1f} s."
        )
        return " ".join([f"Shape Cache: {model_name} ({node}{self.model_hash[:8]}{flags}): {counts}", *self.reasons])


class Report:
    def __init__(self) -> None:
        self._runs: deque[RunRecord] = deque(maxlen=KEPT_RUNS)

    def add(self, record: RunRecord) -> None:
        self._runs.append(record)

    def to_json(self, models: Iterable[ModelCache]) -> dict[str, Any]:
        return {
            "models": [model.describe() for model in models],
            "runs": [record.to_json() for record in self._runs.copy()],
        }
