"""A miss as a user is shown it: the cause in terms of the job, what to do, and the tree of what was warm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..blocks.call import Call
from ..buckets.trie import Step, divergence_tree
from ..buckets.workload import Workload
from ..cache.region import Region
from ..errors import Frozen, OverLimit, Queued
from ..settings import Policy
from .reasons import NEVER_BUILT, REMOVED, UNFINISHED

FREEZE_OFF = "To build it, run it once with freeze off."
RAISE_LIMIT = "Raise max_graphs, or remove a build."


@dataclass
class MissRecord:
    region: str
    outcome: str  # "eager", "built" or "stopped"
    size: str | None
    detail: str  # as in the run's reasons
    cause: str
    advice: str | None = None
    tree: dict[str, Any] | None = None
    calls: int = 0

    def explain(
        self, region: Region, call: Call, policy: Policy, workload: Workload | None, error: Exception | None
    ) -> None:
        """For a call that no bucket covers. `error` is what forbade a build, if anything did."""
        headers = [bucket.header for bucket in region.buckets]
        alike = [header for header in headers if header.coverage.takes_arguments(call.shapes)]
        size = None
        if workload and alike and not region.covering(call):
            size = workload.unlike(header.built_for for header in alike if header.built_for)
        if isinstance(error, Frozen):
            prefix, remedy = "frozen, and ", FREEZE_OFF
        elif isinstance(error, OverLimit):
            prefix, remedy = "max_graphs is reached, and ", RAISE_LIMIT
        else:
            prefix, remedy = "", None
        if isinstance(error, Queued):
            self.cause = f"{size or 'it'} is being built in the background"
        elif not headers and str(error).endswith((NEVER_BUILT, REMOVED)):
            self.cause = f"{prefix}{region.name} has no build"
        elif size and not str(error).endswith(UNFINISHED):
            self.cause = f"{prefix}{size} {'has' if error else 'had'} no build"
        self.advice = " ".join(filter(None, (remedy, size and _wider(policy)))) or None

    def draw_tree(self, region: Region, call: Call, steps: Sequence[Step] | None) -> None:
        """`steps` are those of the call's own graph. A frozen miss is not traced, and so has none."""
        graphs: list[tuple[Sequence[Step], dict[str, Any]]] = []
        for bucket in region.buckets:
            header = bucket.header
            why_not = next(iter(header.coverage.differences(call.shapes)), None)
            graphs.append((header.steps, {"bucket_id": header.id, "covers": bucket.covers, "why": why_not}))
        if graphs and steps is not None:
            graphs.append((steps, {"bucket_id": None, "covers": self.size, "why": None}))
        self.tree = divergence_tree(graphs) if graphs else None


def _wider(policy: Policy) -> str | None:
    changes = {
        "any size on": not policy.dynamic,
        "any batch on": not policy.unbacked,
        "tie equal sizes off": policy.duck_shape,
    }
    needed = " and ".join(words for words, applies in changes.items() if applies)
    return f"With {needed}, one build covers every size and batch." if needed else None
