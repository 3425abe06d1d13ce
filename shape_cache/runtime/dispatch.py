"""The decision for each call of a block: an open lane, a live bucket, a stored one, a build, pieces, or eager."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from ..blocks.call import Call
from ..blocks.discovery import RegionPlan
from ..blocks.refusals import check_call
from ..cache.region import Region
from ..compiler import REJECTED
from ..errors import Frozen, Interrupted, Miss, Obstructed, Unrepeatable
from ..timing.pacing import place_of
from .around import Around
from .building import build
from .long_way import run_live
from .ordering import enclosing
from .paced import IN_PIECES, decline, is_settled, note_served_in_pieces, paced
from .quick_way import take_lane
from .restoring import restore
from .run import Run


def dispatch(
    run: Run,
    plan: RegionPlan,
    block: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    objection: Miss | None = None,
    eager: Callable[[], Any] | None = None,
) -> Any:
    """`objection` is what the caller knows against compiling this block as a whole.

    `eager` is given for a piece, and runs in the place of its `forward`. A piece that is Obstructed raises that.
    """
    step = run.meter.current()
    if run.declined and step and (miss := run.declined.get((block, step.case, place_of(plan.id, args, kwargs)))):
        run.meter.count_declined(step, miss)
        return forward(*args, **kwargs)
    around = run.arounds.get(_kind_of_call(run, block, args, kwargs)) if run.arounds and not eager else None
    id = plan.id + IN_PIECES if around else plan.id
    pace = step.case.paces.get(place_of(id, args, kwargs)) if step and (around or not objection) else None
    if around:
        usual = functools.partial(_go_around, run, plan, block, around, forward, args, kwargs)
    else:
        usual = functools.partial(_decide, run, plan, block, forward, args, kwargs, objection, eager)
    if step is None or pace is None or enclosing.get():  # a block's pieces are timed together
        return usual()
    compiled = step.compiled
    if is_settled(run, step, pace):
        result = usual()
    elif verdict := pace.verdict:
        decline(run, plan, block, step, verdict, args, kwargs)
        result = forward(*args, **kwargs)
    else:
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
    objection: Miss | None,
    eager: Callable[[], Any] | None,
) -> Any:
    region = call = finish = around = None
    try:
        lanes = None if objection else run.lanes.get(plan.id)
        if lanes and (result := take_lane(run, lanes, block, forward, args, kwargs)) is not REJECTED:
            return result
        call = Call(run.model.host, block, forward, args, kwargs)
        region = run.region(plan, call)
        if objection:
            raise copy.copy(objection)  # its traceback would keep the call
        return serve(run, region, call)
    except Exception as error:
        if isinstance(error, Unrepeatable) or run.model.host.process.must_raise(error):
            raise
        if isinstance(error, Obstructed) and region and run.settings.scope == "blocks":
            region.state.is_split = True
            if eager:
                raise
            around = run.arounds[_kind_of_call(run, block, args, kwargs)] = Around(run, block, error, dispatch)
        else:
            run.misses.missed(plan.name, error, region, call)
            finish = error.finish if isinstance(error, Interrupted) else None
    if finish:
        return finish()
    call = None  # it may hold copies of the arguments
    try:
        if around:
            return _go_around(run, plan, block, around, forward, args, kwargs)
        return eager() if eager else forward(*args, **kwargs)
    except Exception as error:
        if region and not run.model.host.process.must_raise(error):
            region.state.forget_failed_traces()  # the call itself was wrong, which says nothing about the block
        raise


def _go_around(
    run: Run, plan: RegionPlan, block: nn.Module, around: Around, forward: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """It counts as one call if all its pieces ran the same way. With no piece, it has run uncompiled."""
    if not plan.paths:  # a part of a block, for which that block answers
        return around(forward, args, kwargs)
    step, before = run.meter.current(), run.meter.block_calls()
    token = enclosing.set((block, args, kwargs))
    try:
        result = around(forward, args, kwargs)
    finally:
        enclosing.reset(token)
    compiled, eager = map(operator.sub, run.meter.block_calls(), before)
    if not (compiled or eager):
        run.misses.missed(plan.name, Miss(around.reason))
        return result
    run.record.in_pieces = True
    run.record.note(f"{plan.name} runs in pieces, around what cannot be compiled: {around.reason}.")
    if not compiled:
        run.meter.count_eager(1 - eager)
    elif step and not eager:
        step.compiled -= compiled - 1
        note_served_in_pieces(run, step, plan, block, around.reason, args, kwargs)
    return result


def _kind_of_call(run: Run, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """A block may be obstructed in only some of a step's calls."""
    options = run.model.host.options
    given = kwargs.get(options.argument or "")
    return block, options.state(given) if isinstance(given, dict) else None, *map(type, (*args, *kwargs.values()))


def serve(run: Run, region: Region, call: Call) -> Any:
    """The long way. Raises Miss."""
    try:
        if not region.state.is_split:
            run.setbacks.recall_frozen_miss(region, call)
        check_call(call, run.settings.scope)
        with run.setbacks.remembering(region, call):
            result = run_live(run, region, call)
            return _run_cold(run, region, call) if result is REJECTED else result
    except Miss as miss:
        # A frozen model cannot find out what obstructs a call, so it tries the pieces that it has.
        takes_any = isinstance(miss, Frozen) and not region.buckets
        if not isinstance(miss, (Interrupted, Obstructed)) and (cause := region.state.obstruction(call, takes_any)):
            raise cause from None
        raise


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
