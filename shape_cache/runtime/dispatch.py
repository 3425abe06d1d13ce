"""The decision for each call of a block: an open lane, a live bucket, a stored one, a build, or eager."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..blocks.call import Call
from ..blocks.discovery import RegionPlan
from ..blocks.refusals import check_call
from ..cache.region import Region
from ..compiler import REJECTED
from ..errors import Interrupted, Miss, Unrepeatable
from ..timing.pacing import place_of
from .building import build
from .long_way import run_live
from .paced import is_settled, paced
from .quick_way import take_lane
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
    step = run.meter.current()
    pace = step.case.paces.get(place_of(plan.id, args, kwargs)) if step and not objection else None
    if step is None or pace is None:
        return _decide(run, plan, block, forward, args, kwargs, objection)
    compiled = step.compiled
    if is_settled(run, step, pace):
        result = _decide(run, plan, block, forward, args, kwargs, None)
    else:
        usual = functools.partial(_decide, run, plan, block, forward, args, kwargs, None)
        result = paced(run, plan, block, step, pace, usual, lambda: forward(*args, **kwargs))
    run.meter.paced[pace] += step.compiled - compiled
    return result


def _decide(
    run: Run,
    plan: RegionPlan,
    block: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    objection: str | None,
) -> Any:
    region = call = finish = None
    try:
        lanes = None if objection else run.lanes.get(plan.id)
        if lanes and (result := take_lane(run, lanes, block, forward, args, kwargs)) is not REJECTED:
            return result
        call = Call(run.model.host, block, forward, args, kwargs)
        region = run.region(plan, call)
        if objection:
            raise Miss(objection)
        return serve(run, region, call)
    except Exception as error:
        if isinstance(error, Unrepeatable) or run.model.host.process.must_raise(error):
            raise
        run.misses.missed(plan.name, error, region, call)
        finish = error.finish if isinstance(error, Interrupted) else None
    if finish:
        return finish()
    call = None  # it may hold copies of the arguments
    try:
        return forward(*args, **kwargs)
    except Exception:
        if region:
            region.state.forget_failed_traces()  # the call itself was wrong, which says nothing about the block
        raise


def serve(run: Run, region: Region, call: Call) -> Any:
    """The long way. Raises Miss."""
    run.setbacks.recall_frozen_miss(region, call)
    check_call(call, run.settings.scope)
    with run.setbacks.remembering(region, call):
        result = run_live(run, region, call)
        return _run_cold(run, region, call) if result is REJECTED else result


def _run_cold(run: Run, region: Region, call: Call) -> Any:
    if call.is_captured:
        raise Miss("the host was capturing a CUDA graph, and no build was loaded")
    with run.meter.waiting(), region.cold_lock, run.model.host.process.unrecorded():
        region.refresh(run.store.listing(region).headers)
        if not restore(run, region, call):
            build(run, region, call)  # a Miss when frozen, at `max_graphs`, or left to the background
    result = run_live(run, region, call)
    if result is REJECTED:
        raise Miss("its new build does not fit the very call that it was made for")
    return result
