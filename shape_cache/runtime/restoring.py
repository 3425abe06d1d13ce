"""Connects a call to a bucket that exists, in this process or in the store. Nothing here builds."""

from __future__ import annotations

from typing import Any

from ..blocks.call import Call
from ..blocks.copies import resized
from ..buckets.header import Header
from ..builds.producing import policy_for
from ..cache.region import Bucket, Region
from ..compiler import Binding, Program, Substitute, Trace
from ..errors import Miss, summary
from ..store import UnreadableBucket
from .run import Run


def restore(run: Run, region: Region, call: Call) -> bool:
    """Whether the call now has a live bucket, and a binding or a trace that leads to it."""
    candidates = run.candidates(region, call)
    for bucket in candidates:
        if bucket.header.favourite and not bucket.opened and not _connect(run, region, call, bucket):
            _trace_like(run, region, call, bucket.header)
    for untraced in (None, *candidates):
        if untraced and untraced in region.buckets:
            _trace_like(run, region, call, untraced.header)
        if any(_connect(run, region, call, bucket) for bucket in run.candidates(region, call)):
            return True
    return False


def _connect(run: Run, region: Region, call: Call, bucket: Bucket) -> bool:
    blobs = None
    try:
        if not bucket.opened:
            blobs = run.model.read(bucket.header)
            bucket.bindings, bucket.opened = Binding.all_in(blobs), True
        traces = (trace for trace in region.traces if trace.digest == bucket.header.graph)
        if not (bucket.takes(call) or any(trace.accepts(call.shared_frame) for trace in traces)):
            return False
        if bucket.program is None:
            with run.meter.doing("restoring", region):
                bucket.program = Program.restored(blobs or run.model.read(bucket.header), call.device)
            run.meter.count_live(bucket.header, built=False)
        return True
    except UnreadableBucket as error:
        reason = str(error)
    except Exception as error:
        if isinstance(error, Miss) or run.model.host.process.must_raise(error):
            raise
        reason = f"A stored build of {region.name} cannot be restored ({summary(error)})."
        region.state.unusable[bucket.header.id] = reason
    run.store.skip(bucket.header, reason)
    region.drop(bucket)
    return False


def _trace_like(run: Run, region: Region, call: Call, header: Header) -> None:
    """Traces the call at the bucket's own sizes, which gives the bucket's graph if it is right for this block.

    At other sizes, some that are equal or 1 by chance could give another.
    """
    if failure := region.state.failed_trace(call):
        raise Miss(failure)
    if region.state.failed_trace(call, header.id):
        return
    example = resized(call, header.coverage.example)
    frame = example.frame()
    earlier = [trace for trace in region.traces if trace.made_for == header.id]
    if any(trace.accepts(frame) for trace in earlier):
        return
    if earlier and region.spare_traces <= 0:
        raise Miss("something that it reads keeps changing, so it is not traced again")
    policy = policy_for(run.policy_for(region), header.favourite)
    scratch, used = call.scratch(run.settings.scope), list[Substitute | None]()

    def noting(module: str, name: str, value: Any) -> Substitute | None:
        used.append(call.host.process.substitute(module, name, value))
        return used[-1]

    for substitutes in (noting, None):  # the bucket may be of the host's own function
        trace = Trace(policy, scratch, made_for=header.id, is_block=region.is_block, substitutes=substitutes)
        try:
            with run.meter.doing("restoring", region):
                trace.record(
                    frame if substitutes else example.frame(), example.shapes, header.coverage.unbacked, build=False
                )
        except Miss as miss:  # the bucket's sizes or its unbacked batch may be the cause, which a build does not share
            if substitutes:
                region.state.add_failed_trace(call, miss, header.id)
            return
        region.add_trace(trace)
        if trace.digest == header.graph or not any(used):
            return
