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
        self._passed_by: set[tuple[str | None, str | None]] = set()  # in the last job that has finished

    def ran(self, run: RunRecord, skipped: Iterable[str | None]) -> None:
        for id in skipped:
            # It may feed a sampler of its own as well.
            _, own = self._last.get((run.workflow_id, id), ("", None))
            if not (own and own.state == "running"):
                self._last[run.workflow_id, id] = "skipped", None
        self._last[run.workflow_id, run.node_id] = "ran", run
        self._passed_by.discard((run.workflow_id, run.node_id))

    def job_ended(self, workflow_id: str | None, used: Collection[str | None], cached: Collection[str]) -> None:
        """ComfyUI had the results of the `cached` nodes, and those of all that uses them."""
        known = self._last.snapshot()
        for (workflow, id), (_, run) in known.items():
            if run and workflow == workflow_id and id in cached:
                self._last[workflow, id] = "cached", run
        others = {key for key in self._passed_by if key in known and key[0] != workflow_id}
        self._passed_by = others | {key for key in known if key[0] == workflow_id and key[1] not in (*used, *cached)}

    def to_json(self, workflow_id: str | None) -> dict[str | None, Any]:
        return {
            id: {
                "last_job": outcome,
                "run": run.to_json(brief=True) if run else None,
                "passed_by": (workflow, id) in self._passed_by,
            }
            for (workflow, id), (outcome, run) in self._last.snapshot().items()
            if workflow == workflow_id
        }
