"""The decision for each call of a block: an open lane, a live bucket, a stored one, a build, or eager."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .building import build
from .call import Call
from .compiler import REJECTED
from .discovery import RegionPlan
from .errors import Interrupted, Miss, Unrepeatable
from .execution import run_live
from .lanes import take_lane
from .pacing import place_of
from .region import Region
from .restoring import restore
from .run import Run
from .timing import is_settled, paced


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
        if isinstance(error, Unrepeatable) or run.model.host.must_raise(error):
            raise
        run.missed(plan.name, error, region, call)
        finish = error.finish if isinstance(error, Interrupted) else None
    if finish:
        return finish()
    call = None  # it may hold copies of the arguments
    try:
        return forward(*args, **kwargs)
    except Exception:
        if region:
            region.forget_trace_failures()  # the call itself was wrong, which says nothing about the block
        raise


def serve(run: Run, region: Region, call: Call) -> Any:
    """The long way. Raises Miss."""
    run.recall_frozen_miss(region, call)
    call.check(run.settings.scope)
    with run.remembering_misses(region, call):
        result = run_live(run, region, call)
        return _run_cold(run, region, call) if result is REJECTED else result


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
