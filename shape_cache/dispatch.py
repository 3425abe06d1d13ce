"""The decision for each call of a block: an open lane, a live bucket, a stored one, a build, or eager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from .building import build
from .call import Call
from .compiler import REJECTED
from .discovery import RegionPlan
from .errors import Miss, Unrepeatable
from .execution import run_live
from .lanes import take_lane
from .region import Region
from .restoring import restore
from .run import Run


def dispatch(
    run: Run,
    plan: RegionPlan,
    block: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    objection: str | None = None,
) -> Any:
    """`objection` is the adapter's reason to run this block eagerly, if it has one."""
    region = call = None
    try:
        lanes = None if objection else run.lanes.get(plan.id)
        if lanes and (result := take_lane(run, lanes, block, forward, args, kwargs)) is not REJECTED:
            return result
        call = Call(run.model.host, block, forward, args, kwargs)
        region = run.region(plan, call)
        if objection:
            raise Miss(objection)
        run.recall_frozen_miss(region, call)
        call.check(run.settings.scope)
        with run.remembering_misses(region, call):
            result = run_live(run, region, call)
            return _run_cold(run, region, call) if result is REJECTED else result
    except Exception as error:
        if isinstance(error, Unrepeatable) or run.model.host.must_raise(error):
            raise
        run.missed(plan.name, error, region, call)
    try:
        return forward(*args, **kwargs)
    except Exception:
        if region:
            region.forget_trace_failures()  # the call itself was wrong, which says nothing about the block
        raise


def _run_cold(run: Run, region: Region, call: Call) -> Any:
    if call.is_captured:
        raise Miss("the host was capturing a CUDA graph, and no bucket was live")
    with run.meter.waiting(), region.lock, run.unrecorded():
        region.refresh(run.listing(region).headers)
        if not restore(run, region, call):
            build(run, region, call)  # a Miss when frozen, at `max_graphs`, or left to the background
    result = run_live(run, region, call)
    if result is REJECTED:
        raise Miss("torch's guards reject the very call that was traced")
    return result
