"""What becomes of a bucket that raises, or that gives a wrong result."""

from __future__ import annotations

import functools
import logging
import traceback
from collections.abc import Sequence

from ..blocks.call import Call
from ..blocks.resuming import Journal
from ..cache.build_state import FailedBuild
from ..cache.region import Bucket, Region
from ..compiler import LateFailure
from ..errors import Interrupted, Miss, Unrepeatable, summary
from .run import Run

log = logging.getLogger("shape_cache")


def failed(
    run: Run,
    region: Region,
    bucket: Bucket,
    call: Call,
    error: Exception,
    journal: Journal,
    overwritten: Sequence[str],
    *,
    is_undone: bool = False,
) -> Exception:
    """What to raise for an error in a real call: a Miss, unless it is the host's or the block cannot be run again."""
    reason = explained(run, region, bucket, call, error)
    if isinstance(error, LateFailure) and overwritten and not is_undone:
        return Unrepeatable(f"In {region.name}, {reason}, and it had begun to overwrite the block's input.")
    call.host.layers.rewinder(list(call.twin.layers.values()))()
    if journal.results:
        return Interrupted(reason, functools.partial(journal.resume, call, overwritten))
    return Miss(reason)


def explained(run: Run, region: Region, bucket: Bucket, call: Call, error: Exception) -> str:
    """The reason for an eager call. An error that belongs to the host is raised again."""
    error = LateFailure.cause_of(error)
    if call.host.process.must_raise(error):
        raise error
    return str(error) if isinstance(error, Miss) else _set_aside(run, region, bucket, call, error)


def _set_aside(run: Run, region: Region, bucket: Bucket, call: Call, error: Exception) -> str:
    """For this run only, since the cause may be the job's. At a size that it has never run, it may be the batch."""
    reason = run.setbacks.failed_buckets[bucket] = f"its build failed when it ran ({summary(error)})"
    run.lanes.clear()
    if bucket.header.coverage.unbacked and call.signature not in bucket.proven and not _is_from_operation(error):
        if _is_first_trial(run, bucket):
            retire(run, region, bucket, reason)
        elif bucket.unsaved:
            region.state.backed_because = f"with one build for every batch size, {reason}"
            region.drop(bucket)
    return reason


def _is_first_trial(run: Run, bucket: Bucket) -> bool:
    """Whether the bucket was built in the background and has yet to serve a real call."""
    return not bucket.hits and run.model.ledger.has_delivered(bucket.header.id)


def _is_from_operation(error: Exception) -> bool:
    """And so from the host's layer or a patch. All that check their result have that name."""
    return any(frame.f_code.co_name == "operation" for frame, _ in traceback.walk_tb(error.__traceback__))


def retire(run: Run, region: Region, bucket: Bucket, difference: str) -> str:
    reason = f"its build was retired, because {difference}"
    log.warning(
        "Shape Cache retired a build of %s, because %s. The job keeps the uncompiled result.", region.name, difference
    )
    run.lanes.clear()
    with region.cold_lock:
        region.drop(bucket)
        is_own = bucket.unsaved or run.model.ledger.has_delivered(bucket.header.id)
        run.model.retire(region, bucket.header, f"A stored build of {region.name} was retired, because {difference}.")
        if bucket.header.coverage.unbacked:  # worth one more build
            region.state.backed_because = f"with one build for every batch size, {difference}"
            if _is_first_trial(run, bucket):
                run.warm_up_again()
        elif is_own:  # else the machine that built it may be at fault
            traces = [trace for trace in region.traces if trace.digest == bucket.header.graph]
            region.state.add_failed_build(FailedBuild(reason, bucket.bindings, bucket.header.coverage))
            region.state.add_failed_build(FailedBuild(reason, traces))
    return reason
