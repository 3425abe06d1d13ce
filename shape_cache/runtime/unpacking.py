"""Serves a layer's weight from the bucket of its type, once that has been seen to give what the host gives."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..blocks.call import Call
from ..blocks.discovery import RegionPlan
from ..blocks.stash import stashed
from ..blocks.verification import relative_difference
from ..buckets.header import WEIGHTS_SUFFIX
from ..compiler import REJECTED
from ..errors import Miss, Queued, summary
from ..kernels.gguf import FORMATS, Unpack
from ..kernels.packed import Packed
from ..util.digest import code_digest, digest
from .dispatch import serve
from .quick_way import take_lane
from .run import Run

log = logging.getLogger("shape_cache")

_BLOCKS = {kind: Unpack(kind) for kind in FORMATS}
_PLANS = {
    kind: RegionPlan(digest([kind, code_digest([format.parts])]), kind + WEIGHTS_SUFFIX, "Unpack", (), is_block=False)
    for kind, format in FORMATS.items()
}
_agreement: dict[Hashable, bool] = {}


def unpacked_as_host_does(
    run: Run,
    packed: Packed,
    by_host: Callable[[], Tensor],
    code: Hashable,
    patch: Callable[[Tensor], None] | None = None,
) -> Tensor | None:
    """A run's `Unpacker`. Each type of weight is a small region, with one bucket for weights of any size."""
    case = packed.kind, packed.working, packed.dtype, packed.data.device, code, patch is None
    agrees = _agreement.get(case)
    if agrees is False:
        run.record.note(
            f"{packed.kind} weights are unpacked uncompiled: their build does not give what the host gives."
        )
    if agrees is False or case in run.setbacks.not_unpacked:
        return None
    weight = _unpacked(run, packed, case)
    if weight is not None and patch:
        patch(weight)
    if weight is None or agrees:
        return weight
    with run.meter.waiting(), run.model.host.process.unrecorded():
        ours, weight = stashed(weight), None  # the two together might not fit
        weight = by_host()
        is_alike = (ours.shape, ours.dtype) == (weight.shape, weight.dtype)
        bound = max(torch.finfo(packed.dtype).eps, 1e-5)
        _agreement[case] = is_alike and relative_difference(weight, ours) <= bound
    return weight


def _unpacked(run: Run, packed: Packed, case: Hashable) -> Tensor | None:
    plan, block = _PLANS[packed.kind], _BLOCKS[packed.kind]
    try:
        octets = packed.data.view(torch.uint8).view(-1, block.size)
        args = octets, octets.view(torch.float16), packed.working, packed.dtype
        result = take_lane(run, run.lanes.get(plan.id, []), block, block.forward, args, {})
        if result is REJECTED:
            call = Call(run.model.host, block, block.forward, args, {})
            result = serve(run, run.region(plan, call), call)
        weight: Tensor = result.view(packed.shape)
        return weight
    except Exception as error:
        if run.model.host.process.must_raise(error):
            raise
        run.setbacks.not_unpacked.add(case)
        if not isinstance(error, Queued):  # the list of background builds shows that, and no block is eager for it
            run.record.note(f"{plan.name} are unpacked uncompiled: {summary(error)}.")
        log.debug("A weight was left to the host", exc_info=not isinstance(error, Miss))
        return None
