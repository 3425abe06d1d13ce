"""What last happened at each Compile node of a workflow, for a page that has just been loaded or told nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from ...shape_cache.reporting.record import RunRecord
from ...shape_cache.util.recent import Recent

_KEPT_NODES = 256


class NodeLog:
    def __init__(self) -> None:
        self._last: Recent[tuple[str | None, str | None], tuple[str, RunRecord | None]] = Recent(_KEPT_NODES)

    def ran(self, run: RunRecord, skipped: Iterable[str | None]) -> None:
        for id in skipped:
            # It may feed a sampler of its own as well.
            _, own = self._last.get((run.workflow_id, id), ("", None))
            if not (own and own.state == "running"):
                self._last[run.workflow_id, id] = "skipped", None
        self._last[run.workflow_id, run.node_id] = "ran", run

    def served_from_cache(self, workflow_id: str | None, node_ids: Collection[str]) -> None:
        """ComfyUI had these nodes' results, and those of all that uses them."""
        for (workflow, id), (_, run) in self._last.snapshot().items():
            if run and workflow == workflow_id and id in node_ids:
                self._last[workflow, id] = "cached", run

    def to_json(self, workflow_id: str | None) -> dict[str | None, Any]:
        return {
            id: {"last_job": outcome, "run": run.to_json(brief=True) if run else None}
            for (workflow, id), (outcome, run) in self._last.snapshot().items()
            if workflow == workflow_id
        }
