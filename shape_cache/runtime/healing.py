"""Tells a bucket that an update has outdated, or that has been lost, from a call that was never warm."""

from __future__ import annotations

import contextlib

from ..blocks.call import Call
from ..buckets.expressions import holds
from ..cache.region import Bucket, Region
from ..compiler import Binding
from ..store import UnreadableBucket
from ..util.digest import digest
from .run import Run


def is_outdated(run: Run, bucket: Bucket, call: Call) -> bool:
    """Whether the code that it was traced from is no longer this process's."""
    bindings = bucket.bindings
    if not bucket.opened:
        with contextlib.suppress(UnreadableBucket):
            bindings = bucket.bindings = Binding.all_in(run.model.read(bucket.header))
    return bool(bindings) and all(binding.has_other_code(call.shared_frame) for binding in bindings)


def thaw_for_a_loss(run: Run, region: Region, call: Call) -> None:
    """For a frozen call that no bucket serves. If one used to, the model warms up afresh, once for each bucket."""
    if not run.settings.warmup_runs:
        return
    if covering := region.covering(call):
        is_lost = all(is_outdated(run, bucket, call) for bucket in covering)
        lost, cause = {bucket.header.id for bucket in covering if is_lost}, "the code that it calls has changed"
    else:
        lost, cause = _vanished(run, region, call), "its build is gone or cannot be used"
    if lost - region.mourned:
        region.mourned |= lost
        run.thaw(f"Freeze is on, but {region.name} had a build, but {cause}, so the model warms up afresh.")


def _vanished(run: Run, region: Region, call: Call) -> set[str]:
    present, key, found = {bucket.header.id for bucket in region.buckets}, digest(region.key), set()
    present |= {delivery.header.id for delivery in run.model.ledger.unseen(run.store.began)}
    for id, (its_key, conditions) in run.model.store.read_notes(run.model.plan.model_hash).built.items():
        with contextlib.suppress(LookupError, TypeError, RecursionError):  # other arguments, or damaged notes
            if its_key == key and id not in present and all(holds(item, call.shapes.sizes) for item in conditions):
                found.add(id)
    return found
