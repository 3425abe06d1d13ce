"""How each Warm-up node's lists have fared, with what a page needs in order to tell whether that still holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from comfy import model_management

from ...shape_cache.cache.caches import Caches
from ...shape_cache.cache.region import Bucket
from ...shape_cache.runtime.engine import Job
from ...shape_cache.util.digest import digest
from ...shape_cache.util.recent import Recent
from ...shape_cache.warm_list import result_lines

_KEPT_LISTS = 32
_SHOWN_LINES = 100


@dataclass
class WarmUp:
    prompt_id: str | None
    lists: dict[str, Any]  # the node's inputs
    entries: int
    number: int = 0
    entry: str = ""
    state: str = "running"  # then "finished", "cancelled" or "failed"
    lines: list[str] = field(default_factory=list)
    covered: bool = False
    nodes: dict[str | None, Any] = field(default_factory=dict)  # the Compile nodes that it went through


class WarmLog:
    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self._lists: Recent[tuple[str | None, str, str], WarmUp] = Recent(_KEPT_LISTS)

    @contextlib.contextmanager
    def following(
        self, job: Job, node_id: str, lists: dict[str, Any], results: list[Any], entries: int
    ) -> Iterator[WarmUp]:
        """The `with` block adds to `results`."""
        warm_up = WarmUp(job.origin.get("prompt_id"), lists, entries)
        self._lists[job.origin.get("workflow_id"), node_id, digest(sorted(lists.items()))] = warm_up
        before = {bucket: bucket.hits for model in self._caches.all() for bucket in model.live_buckets()}
        state = "failed"
        try:
            yield warm_up
            state = "finished"
        except model_management.InterruptProcessingException:
            state = "cancelled"
            raise
        finally:
            warm_up.lines = result_lines(results)[:_SHOWN_LINES]
            warm_up.covered = all(result["covered"] for result in results)
            warm_up.nodes, warm_up.state = _nodes_of(job, before), state

    def under_way(self) -> dict[str, Any] | None:
        running = (vars(item) for item in self._lists.snapshot().values() if item.state == "running")
        return next(({name: it[name] for name in ("prompt_id", "entry", "number", "entries")} for it in running), None)

    def to_json(self, workflow_id: str | None) -> dict[str, list[dict[str, Any]]]:
        """By node, the latest last."""
        found: dict[str, list[dict[str, Any]]] = {}
        for (workflow, id, _), warm_up in self._lists.snapshot().items():
            if workflow == workflow_id:
                found.setdefault(id, []).append(asdict(warm_up))
        return found


def _nodes_of(job: Job, before: dict[Bucket, int]) -> dict[str | None, Any]:
    return {
        run.record.node_id: {
            **{"model_hash": run.record.model_hash, "label": run.record.label, "policy": asdict(run.model.policy)},
            "buckets": sorted(
                {bucket.header.id for bucket in run.model.live_buckets() if bucket.hits > before.get(bucket, 0)}
            ),
        }
        for run in job.runs.values()
        if run.warming
    }
