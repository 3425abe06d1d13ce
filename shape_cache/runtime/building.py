"""For a call that no bucket serves: asks where one is to be built, and builds it, queues it or says why not."""

from __future__ import annotations

import functools
import logging
from concurrent import futures
from dataclasses import replace

from ..blocks.call import Call
from ..builds import aside
from ..builds.admitting import admit
from ..builds.decision import Decision, Situation, Where, decide
from ..builds.producing import Product, produce
from ..builds.request import Request
from ..builds.sketch import Sketch
from ..cache.model import ModelCache
from ..cache.region import SPARE_TRACES, Region
from ..compiler import Trace
from ..doctor.findings import build_obstacle, store_problem
from ..errors import Miss, OverLimit, Queued, summary
from ..reporting.reasons import NEVER_BUILT, UNFINISHED, why_not_warm
from .healing import is_outdated, thaw_for_a_loss
from .ordering import order_for
from .run import Run

log = logging.getLogger("shape_cache")


def build(run: Run, region: Region, call: Call) -> None:
    """Returns only if the call now has a live bucket."""
    own = [trace for trace in region.traces if trace.accepts(call.shared_frame)]
    situation, limit = _situation(run, region, call)
    decision, sketch = decide(region.state, situation), None
    if decision.where in (Where.WORKER, Where.IDLE):  # only then is a sketch worth its time
        sketch, situation = _sketched(call, situation)
        decision = decide(region.state, situation)
    if decision.where is Where.REFUSE:
        raise _refusal(run, region, call, decision, next(iter(own), None))
    if problem := store_problem(run.model.store.folder):
        run.record.note(problem)
    if decision.where is Where.NOW:
        if decision.why:
            run.record.note(f"{region.name} was built in the job: {decision.why}.")
        return _build_now(run, region, call, own)
    assert sketch
    missed = frozenset([*(bucket.header.id for bucket in region.buckets), *region.state.unusable])
    about = call.signature, call.circumstances, run.store.began, missed, limit
    run.builder.submit(Request(run.model, region, run.queued(), order_for(run, region, call), sketch, *about))
    why = why_not_warm(run.store, region, call, next(iter(own), None))
    raise Queued(Queued.WORDS + (f", because {why}" if why else ""))


def _situation(run: Run, region: Region, call: Call) -> tuple[Situation, int]:
    """With the number of buckets that the region may have, which outdated ones raise."""
    state, waits = region.state, run.waits_for(region)
    failed_build, failed_trace = state.failed_build(call.shapes, lambda: call.shared_frame), state.failed_trace(call)
    if run.frozen and not (failed_build or failed_trace):
        thaw_for_a_loss(run, region, call)
    counted, limit = [bucket for bucket in region.buckets if not bucket.header.favourite], run.settings.max_graphs
    if len(counted) >= limit and not run.frozen:
        limit += sum(is_outdated(run, bucket, call) for bucket in counted)
    if not (waits or run.frozen):
        run.store.take_left_build(region)
    return Situation(
        failed_build=failed_build,
        failed_trace=failed_trace,
        is_frozen=run.frozen,
        is_over_limit=len(counted) >= limit and not run.favours(region),
        waits=waits,
        has_idle_time=run.builder.schedule.has_idle_time,
        is_queue_full=run.builder.is_full,
    ), limit


def _sketched(call: Call, situation: Situation) -> tuple[Sketch | None, Situation]:
    try:
        sketch = Sketch.of(call.shared_frame, call.shared_frame.argument(call.host.options.argument))
    except Exception as error:
        log.debug("A call could not be sketched", exc_info=True)
        return None, replace(situation, in_job_because=f"it cannot be described to a worker ({summary(error)})")
    return sketch, replace(situation, no_worker_because=sketch.obstacle)


def _refusal(run: Run, region: Region, call: Call, decision: Decision, own: Trace | None) -> Miss:
    if decision.forbidden_by is None:
        return Miss(decision.why)
    cause = decision.why
    if decision.forbidden_by is OverLimit:
        cause += f" ({run.settings.max_graphs})"
        own = own or (_trace_for_reason(run, region, call) if run.waits_for(region) else None)
    why = why_not_warm(run.store, region, call, own)
    if run.builder.is_asked_for(region, call.signature) or (not why and run.store.awaits_builds):
        why = UNFINISHED
    return decision.forbidden_by(f"{cause}, and {why or NEVER_BUILT}", own.steps if own else None)


def _trace_for_reason(run: Run, region: Region, call: Call) -> Trace | None:
    """A trace with no build, to find where the call's graph diverges. Half the spare traces stay for restores."""
    if region.spare_traces <= SPARE_TRACES // 2:
        return None
    try:
        with run.meter.doing("tracing", region):
            product = _produced(run, region, call, build=False)
    except Miss:
        return None
    admit(run.model, region, product)
    return product.trace


def _build_now(run: Run, region: Region, call: Call, own: list[Trace]) -> None:
    if obstacle := build_obstacle(call.device):  # a worker looks for itself, since this starts Inductor
        raise Miss(f"it cannot be built here: {obstacle}")
    with run.meter.doing("building", region):
        product = _produced(run, region, call, build=True)
    header, is_plain = product.header, not run.favours(region)
    if header and is_plain and (why := why_not_warm(run.store, region, call, product.trace)):
        run.misses.built_again(region, call, why, header.steps)
    admit(run.model, region, product, is_awaited=True, replacing=own if is_plain else ())
    if header is None:
        raise Miss(product.failure)
    run.meter.count_live(header, built=True)


def _produced(run: Run, region: Region, call: Call, *, build: bool) -> Product:
    """After a cancel a build goes on until the next job, and is kept if it ends."""
    work = functools.partial(produce, order_for(run, region, call), call.frame, build=build)
    check_cancel = call.host.process.check_cancel
    try:
        if not (build and check_cancel):
            return work()
        future = aside.start(work)
        try:
            aside.wait_for(future, check_cancel)
        except BaseException:
            future.add_done_callback(functools.partial(_admit_orphan, run.model, region))
            raise
        return future.result()
    except Miss as miss:
        region.state.add_failed_trace(call, miss)
        raise


def _admit_orphan(model: ModelCache, region: Region, future: futures.Future[Product]) -> None:
    if not future.exception():
        admit(model, region, future.result())
