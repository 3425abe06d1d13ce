"""Builds a bucket for a call, or queues its build, unless freeze, `max_graphs` or an earlier failure forbids it."""

from __future__ import annotations

import functools
import logging
from concurrent import futures

import torch

from .background import aside
from .background.request import Request
from .background.sketch import Sketch
from .call import Call
from .compiler import Trace, unbacked_obstacle
from .doctor import build_obstacle, store_problem
from .errors import Frozen, Miss, OverLimit, Queued, summary
from .families import SHARED_BY_BATCH, argument_of
from .healing import is_outdated, thaw_for_a_loss
from .making import Made, Order, make
from .model import ModelCache
from .reasons import why_not_warm
from .region import SPARE_TRACES, Bucket, Region
from .run import Run

log = logging.getLogger("shape_cache")


def build(run: Run, region: Region, call: Call) -> None:
    """Returns only if the call now has a live bucket."""
    known = [trace for trace in region.traces if trace.accepts(call.shared_frame)]
    retired = (why for old, why in region.retired if old.header.coverage.covers(call.shapes) and old.takes(call))
    if failure := next((trace.failure for trace in known if trace.failure), None) or next(retired, None):
        raise Miss(failure)
    own = known[0] if known else None
    if run.frozen and not region.trace_failure(call):
        thaw_for_a_loss(run, region, call)
    if run.frozen:
        why = why_not_warm(run, region, call, own)
        why = why or ("it is still being built" if run.awaits_builds else "nothing has been built for it")
        raise Frozen(f"the model is frozen, and {why}", own.steps if own else None)
    in_job = run.builds_in_job(region)
    if in_job:  # else the worker looks, since that starts Inductor
        _check_machine(call)
    if failure := region.trace_failure(call):
        raise Miss(failure)
    counted, limit = [bucket for bucket in region.buckets if not bucket.header.favourite], run.settings.max_graphs
    if len(counted) >= limit:
        limit += sum(is_outdated(run, bucket, call) for bucket in counted)
    if len(counted) >= limit and not run.favours(region):
        own = own or (_trace_for_reason(run, region, call) if in_job else None)
        reason = f"it has reached max_graphs ({run.settings.max_graphs}), and {why_not_warm(run, region, call, own)}"
        raise OverLimit(reason, own.steps if own else None)
    if region.spare_traces <= 0 and (failure := region.traces[-1].failure):
        raise Miss(failure)
    if problem := store_problem(run.model.store.folder):
        run.note(problem)
    if not in_job:
        run.note(f"{region.name} was built in the job: {_queue(run, region, call, own, limit)}.")
        _check_machine(call)
    _build_now(run, region, call, known)


def _check_machine(call: Call) -> None:
    if obstacle := build_obstacle(call.device):
        raise Miss(f"it cannot be built here: {obstacle}")


def _queue(run: Run, region: Region, call: Call, own: Trace | None, limit: int) -> str:
    """Raises Queued, or says why the job has to build it."""
    if why := run.model.take_left_build(region) or region.in_job_because:
        region.in_job_because = why
        return why
    if refusal := run.builder.refusal(region, call.device):
        raise Miss(refusal)
    frame = call.shared_frame
    try:
        sketch = Sketch.of(frame, frame.argument(call.host.options_argument))
    except Exception as error:
        log.debug("A call could not be sketched", exc_info=True)
        return f"it cannot be described to a worker ({summary(error)})"
    if sketch.obstacle and not run.builder.schedule.has_idle_time:
        return sketch.obstacle
    missed = frozenset([*(bucket.header.id for bucket in region.buckets), *run.model.unusable])
    about = call.signature, call.circumstances, run.began, missed, limit
    run.builder.submit(Request(run.model, region, run.queued(), _order(run, region, call), sketch, *about))
    why = why_not_warm(run, region, call, own)
    raise Queued(Queued.WORDS + (f", because {why}" if why else ""))


def _build_now(run: Run, region: Region, call: Call, known: list[Trace]) -> None:
    with run.doing("building", region):
        made = _make(run, region, call, build=True)
    why = None if run.favours(region) else why_not_warm(run, region, call, made.trace)
    region.traces = [*(other for other in region.traces if other not in known or run.favours(region)), made.trace]
    if made.built is None:
        raise Miss(made.trace.failure)
    header = made.header()
    made.trace.made_for = header.id
    if why:
        run.built_again(region, call, why, made.trace.steps)
    region.add(Bucket(header, made.built.program, [*filter(None, [made.trace.binding])], opened=True, unsaved=True))
    run.model.unusable.pop(header.id, None)
    run.made_live(region, header, built=True)


def _trace_for_reason(run: Run, region: Region, call: Call) -> Trace | None:
    """A trace with no build, to find where the call's graph diverges. Half the spare traces stay for restores."""
    if region.spare_traces <= SPARE_TRACES // 2:
        return None
    try:
        with run.doing("tracing", region):
            trace = _make(run, region, call, build=False).trace
    except Miss:
        return None
    region.traces = [*region.traces, trace]
    return trace


def _make(run: Run, region: Region, call: Call, *, build: bool) -> Made:
    order = _order(run, region, call)
    try:
        made = (
            _make_aside(run, order, call) if build and call.host.check_cancel else make(order, call.frame, build=build)
        )
    except Miss as miss:
        region.remember_trace_failure(call, str(miss))
        raise
    if order.unbacked and not made.order.unbacked and not made.trace.failure:
        region.backed_because = made.order.backed_because
    return made


def _make_aside(run: Run, order: Order, call: Call) -> Made:
    """After a cancel the build goes on until the next job, and is kept if it ends."""
    inference = torch.is_inference_mode_enabled()

    def work() -> Made:
        with order.ambient.entered(inference):
            return make(order, call.frame)

    future = aside.start(work)
    try:
        aside.wait_for(future, call.host.check_cancel or bool)
    except BaseException:
        future.add_done_callback(functools.partial(_keep_orphan, run.model))
        raise
    return future.result()


def _keep_orphan(model: ModelCache, future: futures.Future[Made]) -> None:
    if not future.exception() and (made := future.result()).built:
        model.keep(made.header(), made.blobs())


def _order(run: Run, region: Region, call: Call) -> Order:
    unbacked, obstacle = [], None
    if run.policy_for(region).unbacked and call.batch is not None and not run.favours(region):
        obstacle = region.backed_because or unbacked_obstacle(call.batch)
        unbacked = [] if obstacle else _batched_leaves(region, call)
    return Order(
        *(region.key, region.name, call.host, run.policy_for(region), call.ambient, call.shapes),
        *(call.scratch(run.settings.scope), unbacked, obstacle, run.meter.workload if region.is_block else None),
        favourite=run.favours(region),
        is_block=region.is_block,
    )


def _batched_leaves(region: Region, call: Call) -> list[str]:
    """The tensors whose first dimension is the batch. Above batch 1 the sizes tell; at 1 it takes a guess."""
    sizes, first = call.shapes.sizes, call.shapes.batch or ""
    leaves = [leaf for leaf in call.tensors if sizes.get(f"{leaf}:0") == call.batch]
    if call.batch != 1:
        return leaves
    for coverage in (bucket.header.coverage for bucket in region.buckets):
        if coverage.unbacked and coverage.example.sizes.get(first, 1) > 1:
            return [leaf for leaf in leaves if leaf in coverage.unbacked or leaf not in coverage.example.tensors]
    return [leaf for leaf in leaves if f"{leaf}:0" == first or argument_of(leaf) not in SHARED_BY_BATCH]
