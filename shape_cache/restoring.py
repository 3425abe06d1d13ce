"""Connects a call to a bucket that exists, in this process or in the store. Nothing here builds."""

from __future__ import annotations

from .bucket import Header
from .call import Call
from .compiler import Program, Trace
from .errors import Miss, summary
from .region import Bucket, Region
from .run import Run
from .store import UnreadableBucket


def restore(run: Run, region: Region, call: Call) -> bool:
    """Whether the call now has a trace that accepts it and a live bucket for that trace's graph."""
    if _connect(run, region, call):
        return True
    for candidate in region.covering(call):
        _trace_like(run, region, call, candidate.header)
        if _connect(run, region, call):
            return True
    return False


def _connect(run: Run, region: Region, call: Call) -> bool:
    return any(
        trace.digest == bucket.header.graph
        and trace.accepts(call.frame())
        and (bucket.program or _load(run, region, bucket))
        for bucket in region.covering(call)
        for trace in region.traces
    )


def _trace_like(run: Run, region: Region, call: Call, header: Header) -> None:
    """Traces the call at the bucket's own sizes, which gives the bucket's graph if it is right for this block.

    At other sizes, some that are equal or 1 by chance could give another.
    """
    example = call.resized(header.coverage.example)
    frame = example.frame()
    earlier = [trace for trace in region.traces if trace.made_for == header.id]
    if any(trace.accepts(frame) for trace in earlier):
        return
    if failure := region.trace_failure(call):
        raise Miss(failure)
    if earlier and region.spare_traces <= 0:
        raise Miss("something that it reads keeps changing, so it is not traced again")
    trace = Trace(run.settings.policy, call.scratch(run.settings.scope), made_for=header.id)
    try:
        with run.doing("restoring", region):
            trace.record(frame, example.shapes, header.coverage.unbacked, build=False)
    except Miss as miss:
        region.remember_trace_failure(call, str(miss))
        raise
    region.traces = [*region.traces, trace]


def _load(run: Run, region: Region, bucket: Bucket) -> bool:
    try:
        with run.doing("restoring", region):
            bucket.program = Program.restored(run.model.store.read(bucket.header))
    except UnreadableBucket as error:
        reason = str(error)
    except Exception as error:
        if run.model.host.must_raise(error):
            raise
        reason = f"A stored bucket of {region.name} cannot be restored ({summary(error)})."
        run.model.unusable[bucket.header.id] = reason
    else:
        run.made_live(region, bucket.header, built=False)
        return True
    run.skip_stored(bucket.header, reason)
    region.drop(bucket)
    return False
