"""Connects a call to a bucket that exists, in this process or in the store. Nothing here builds."""

from __future__ import annotations

from .call import Call
from .compiler import Program, Trace
from .errors import Miss, summary
from .region import Bucket, Region
from .run import Run
from .store import UnreadableBucket


def restore(run: Run, region: Region, call: Call) -> bool:
    """Whether the call now has a trace that accepts it and a live bucket for that trace's graph."""
    for candidate in region.covering(call):
        graph = _trace_like(run, region, call, candidate).digest
        for bucket in region.covering(call):
            if bucket.header.graph == graph and (bucket.program or _load(run, region, bucket)):
                return True
    return False


def _trace_like(run: Run, region: Region, call: Call, bucket: Bucket) -> Trace:
    """The call's trace under the bucket's own sizes and marks: the same graph, if the bucket is right for it."""
    header, frame = bucket.header, call.frame()
    graphs = {other.header.graph for other in region.covering(call)}
    for trace in region.traces:
        if (trace.digest in graphs or trace.made_for == header.id) and trace.accepts(frame):
            return trace
    if failure := region.trace_failure(call):
        raise Miss(failure)
    if region.spare_traces <= 0 and any(trace.made_for == header.id for trace in region.traces):
        raise Miss("something that it reads keeps changing, so it is not traced again")
    example = call.resized(header.coverage.example)
    trace = Trace(run.settings.policy, call.scratch(run.settings.scope), made_for=header.id)
    try:
        trace.record(example.frame(), example.shapes, header.coverage.unbacked, build=False)
    except Miss as miss:
        region.remember_trace_failure(call, str(miss))
        raise
    region.traces = [*region.traces, trace]
    return trace


def _load(run: Run, region: Region, bucket: Bucket) -> bool:
    try:
        bucket.program = Program.restored(run.model.store.read(bucket.header))
    except Exception as error:
        if run.model.host.must_raise(error):
            raise
        unreadable = isinstance(error, UnreadableBucket)
        run.unusable(
            bucket.header, str(error) if unreadable else f"A stored bucket cannot be restored: {summary(error)}."
        )
        region.drop(bucket)
        return False
    run.made_live(region, bucket.header, built=False)
    return True
