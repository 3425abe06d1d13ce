"""Serves a layer's weight from the bucket of its type, once that has been seen to give what the host gives."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..bucket import WEIGHTS_SUFFIX
from ..call import Call
from ..compiler import REJECTED
from ..digest import code_digest, digest
from ..discovery import RegionPlan
from ..dispatch import serve
from ..errors import Miss, Queued, summary
from ..lanes import take_lane
from ..run import Run
from ..stash import stashed
from ..verification import relative_difference
from .formats import FORMATS, Unpack

log = logging.getLogger("shape_cache")

_BLOCKS = {kind: Unpack(kind) for kind in FORMATS}
_PLANS = {
    kind: RegionPlan(digest([kind, code_digest([format.parts])]), kind + WEIGHTS_SUFFIX, "Unpack", (), is_block=False)
    for kind, format in FORMATS.items()
}
_agreement: dict[Hashable, bool] = {}


class Packed(NamedTuple):
    kind: str
    data: Tensor  # plain, and on the device that computes
    shape: tuple[int, ...]
    working: torch.dtype  # in which the host scales the values
    dtype: torch.dtype


def unpacked_as_host_does(
    run: Run,
    packed: Packed,
    by_host: Callable[[], Tensor],
    code: Hashable,
    patch: Callable[[Tensor], None] | None = None,
) -> Tensor | None:
    """The weight, or None where the host has to see to the layer.

    `by_host` makes it with the host's `code`, and is called for the first weight of each kind. `patch` adds its LoRAs.
    """
    case = packed.kind, packed.working, packed.dtype, packed.data.device, code, patch is None
    agrees = _agreement.get(case)
    if agrees is False:
        run.note(f"{packed.kind} weights are unpacked uncompiled: their bucket does not give what the host gives.")
    if agrees is False or case in run.not_unpacked:
        return None
    weight = _unpacked(run, packed, case)
    if weight is not None and patch:
        patch(weight)
    if weight is None or agrees:
        return weight
    with run.meter.waiting(), run.unrecorded():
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
        if run.model.host.must_raise(error):
            raise
        run.not_unpacked.add(case)
        if not isinstance(error, Queued):  # the list of background builds shows that, and no block is eager for it
            run.note(f"{plan.name} are unpacked uncompiled: {summary(error)}.")
        log.debug("A weight was left to the host", exc_info=not isinstance(error, Miss))
        return None
