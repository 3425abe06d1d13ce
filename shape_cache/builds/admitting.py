"""Takes what a build has produced into its region, wherever it was made."""

from __future__ import annotations

from collections.abc import Sequence

from ..cache.build_state import FailedBuild
from ..cache.model import ModelCache
from ..cache.region import Bucket, Region
from ..compiler import Trace
from .producing import Product


def admit(
    model: ModelCache, region: Region, product: Product, *, is_awaited: bool = False, replacing: Sequence[Trace] = ()
) -> str | None:
    """Gives a reason if the store does not take its bucket.

    One that a job `is_awaited` by goes live at once, and is stored when it has served that call. `replacing` are the
    traces which its own makes needless.
    """
    state, trace, header = region.state, product.trace, product.header
    if product.failure:
        state.add_failed_build(FailedBuild(product.failure, [trace] if trace else []))
        return None
    state.backed_because = product.fell_back or state.backed_because
    if trace:
        region.add_trace(trace, replacing)
    if header is None:
        return None
    state.unusable.pop(header.id, None)
    if not is_awaited:
        return model.keep(header, product.blobs)
    bindings = [trace.binding] if trace and trace.binding else []
    region.add(Bucket(header, product.program, bindings, opened=True, unsaved=True))
    return None
