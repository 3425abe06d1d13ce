"""What becomes of a bucket that raises, or that gives a wrong result."""

from __future__ import annotations

import functools
import logging
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .call import Call
from .compiler import LateFailure
from .errors import Interrupted, Miss, Unrepeatable, summary
from .region import Bucket, Region
from .resuming import Journal

if TYPE_CHECKING:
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
    call.host.rewinder(list(call.twin.layers.values()))()
    if journal.results:
        return Interrupted(reason, functools.partial(journal.resume, call, overwritten))
    return Miss(reason)


def explained(run: Run, region: Region, bucket: Bucket, call: Call, error: Exception) -> str:
    """The reason for an eager call. An error that belongs to the host is raised again."""
    error = LateFailure.cause_of(error)
    if call.host.must_raise(error):
        raise error
    return str(error) if isinstance(error, Miss) else _set_aside(run, region, bucket, call, error)


def _set_aside(run: Run, region: Region, bucket: Bucket, call: Call, error: Exception) -> str:
    """For this run only, since the cause may be the job's. At a size that it has never run, it may be the batch."""
    reason = run.failed_buckets[bucket] = f"its bucket failed when it ran ({summary(error)})"
    run.lanes.clear()
    if bucket.header.coverage.unbacked and call.signature not in bucket.proven and not _is_from_operation(error):
        if run.is_first_trial(bucket):
            retire(run, region, bucket, reason)
        elif bucket.unsaved:
            with region.lock:
                region.backed_because = f"with an unbacked one {reason}"
                region.drop(bucket)
    return reason


def _is_from_operation(error: Exception) -> bool:
    """And so from the host's layer or a patch. All that check their result have that name."""
    return any(frame.f_code.co_name == "operation" for frame, _ in traceback.walk_tb(error.__traceback__))


def retire(run: Run, region: Region, bucket: Bucket, difference: str) -> str:
    reason = f"its bucket was retired, because {difference}"
    log.warning(
        "Shape Cache retired a bucket of %s, because %s. The job keeps eager's result.", region.name, difference
    )
    run.lanes.clear()
    with region.lock:
        region.drop(bucket)
        is_own = bucket.unsaved or run.model.ledger.has_delivered(bucket.header.id)
        run.model.retire(bucket.header, f"A stored bucket of {region.name} was retired, because {difference}.")
        if bucket.header.coverage.unbacked:  # worth one more build
            region.backed_because = f"with an unbacked one {difference}"
            if run.is_first_trial(bucket):
                run.warm_up_again()
        elif is_own:  # else the machine that built it may be at fault
            region.retired = [*region.retired, (Bucket(bucket.header, bindings=bucket.bindings), reason)]
            for trace in region.traces:
                if trace.digest == bucket.header.graph:
                    trace.failure = reason
    return reason
