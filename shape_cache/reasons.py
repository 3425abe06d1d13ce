"""Says in a user's words why no bucket serves a call."""

from __future__ import annotations

from .bucket import key_changes
from .call import Call
from .compiler import Trace
from .coverage import Coverage
from .region import Region
from .run import Run


def why_not_warm(run: Run, region: Region, call: Call, trace: Trace | None) -> str | None:
    """None for a region that has never been built. `trace` is the call's own, if it has one."""
    if not region.buckets:
        others = [header.key for header in run.stored_headers() if header.key.get("region") == region.key["region"]]
        changes = [key_changes(key, region.key) for key in others if key != region.key]
        nearest: list[str] = min(changes, key=len, default=[])
        return ", and ".join(nearest) or None
    divergence = region.trie.divergence(trace.steps) if trace else None
    difference = _changed_state(region, call) if region.covering(call) else _changed_shapes(run, region, call)
    return (
        "; ".join(filter(None, (difference, divergence)))
        or "its graph has other constants or weights than the known ones"
    )


def _changed_shapes(run: Run, region: Region, call: Call) -> str:
    """The first difference from the nearest bucket. The others mostly follow from it."""

    def distance(coverage: Coverage) -> tuple[int, int]:
        gaps = (abs(size - call.shapes.sizes.get(name, 0)) for name, size in coverage.example.sizes.items())
        return len(coverage.differences(call.shapes)), sum(gaps)

    first = min((bucket.header.coverage for bucket in region.buckets), key=distance).differences(call.shapes)[0]
    return f"{first} (duck_shape is on)" if run.settings.policy.duck_shape and first.endswith("tied") else first


def _changed_state(region: Region, call: Call) -> str | None:
    graphs = {bucket.header.graph for bucket in region.covering(call)}
    for trace in region.traces:
        if trace.digest in graphs and (name := trace.objection(call.frame())):
            return f"{name} differs from what the bucket was built with"
    for bucket in region.covering(call):
        if bucket.binding and (name := bucket.binding.objection(call.as_traced(bucket.header.fused_norms).frame())):
            return f"{name} differs from what the bucket was built with"
    return None
