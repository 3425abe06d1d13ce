"""Builds a bucket for a call, unless freeze, the machine, `max_graphs` or an earlier failure forbids it."""

from __future__ import annotations

import time

from .bucket import Header
from .call import Call
from .compiler import Built, Trace, unbacked_obstacle
from .doctor import build_obstacle, store_problem
from .errors import Frozen, Miss, OverLimit
from .families import SHARED_BY_BATCH, argument_of
from .reasons import why_not_warm
from .region import SPARE_TRACES, Bucket, Region
from .run import Run


def build(run: Run, region: Region, call: Call) -> None:
    frame = call.frame()
    known = [trace for trace in region.traces if trace.accepts(frame)]
    if failure := next((trace.failure for trace in known if trace.failure), None):
        raise Miss(failure)
    own = known[0] if known else None
    if run.frozen:
        why = why_not_warm(run, region, call, own)
        raise Frozen(f"the model is frozen, and {why or 'nothing has been built for it'}", own.steps if own else None)
    if obstacle := build_obstacle(call.device):
        raise Miss(f"it cannot be built here: {obstacle}")
    if failure := region.trace_failure(call):
        raise Miss(failure)
    if len(region.buckets) >= run.settings.max_graphs:
        own = own or _trace_for_reason(run, region, call)
        reason = f"it has reached max_graphs ({run.settings.max_graphs}), and {why_not_warm(run, region, call, own)}"
        raise OverLimit(reason, own.steps if own else None)
    if region.spare_traces <= 0 and (failure := region.traces[-1].failure):
        raise Miss(failure)

    if problem := store_problem(run.model.store.folder):
        run.note(problem)
    start = time.perf_counter()
    with run.doing("building", region):
        trace, built, backed_because = _record(run, region, call, build=True)
    why = why_not_warm(run, region, call, trace)
    region.traces = [*(other for other in region.traces if other not in known), trace]
    if built is None:
        raise Miss(trace.failure)
    seconds = round(time.perf_counter() - start, 2)
    header = Header(
        region.key, region.name, trace.digest, built.coverage, trace.steps, seconds, backed_because, run.meter.workload
    )
    trace.made_for = header.id
    if why:
        run.built_again(region, call, why, trace.steps)
    region.add(Bucket(header, built.program, unsaved=True))
    run.model.unusable.pop(header.id, None)
    run.made_live(region, header, built=True)


def _trace_for_reason(run: Run, region: Region, call: Call) -> Trace | None:
    """A trace with no build, to find where the call's graph diverges. Half the spare traces stay for restores."""
    if region.spare_traces <= SPARE_TRACES // 2:
        return None
    try:
        with run.doing("tracing", region):
            trace, _, _ = _record(run, region, call, build=False)
    except Miss:
        return None
    region.traces = [*region.traces, trace]
    return trace


def _record(run: Run, region: Region, call: Call, *, build: bool) -> tuple[Trace, Built | None, str | None]:
    """Traces with an unbacked batch where the policy asks for one, and else, or if that fails, with a backed one."""

    def attempt(unbacked: list[str]) -> tuple[Trace, Built | None]:
        trace = Trace(run.settings.policy, call.scratch(run.settings.scope))
        return trace, trace.record(call.frame(), call.shapes, unbacked, build=build)

    obstacle = failed = None
    if run.settings.unbacked and call.batch is not None:
        obstacle = region.backed_because or unbacked_obstacle(call.batch)
        if obstacle is None:
            try:
                trace, built = attempt(_batched_leaves(region, call))
                failed = trace.failure
            except Miss as miss:
                failed = str(miss)
            if failed is None:
                return trace, built, None
    try:
        trace, built = attempt([])
    except Miss as miss:
        region.remember_trace_failure(call, str(miss))
        raise
    if failed and not trace.failure:
        obstacle = region.backed_because = f"with an unbacked one {failed}"
    return trace, built, obstacle


def _batched_leaves(region: Region, call: Call) -> list[str]:
    """The tensors whose first dimension is the batch. Above batch 1 the sizes tell; at 1 it takes a guess."""
    sizes, first = call.shapes.sizes, call.shapes.batch or ""
    leaves = [leaf for leaf in call.tensors if sizes.get(f"{leaf}:0") == call.batch]
    if call.batch != 1:
        return leaves
    for coverage in (bucket.header.coverage for bucket in region.buckets):
        if coverage.unbacked and coverage.example.sizes.get(first, 1) > 1:
            return [leaf for leaf in leaves if leaf in coverage.unbacked or leaf not in coverage.example.tensors]
    return [leaf for leaf in leaves if f"{leaf}:0" == first or argument_of(leaf) not in SHARED_BY_BATCH]
