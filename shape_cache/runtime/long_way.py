"""The long way through a live bucket. On its first use the bucket is verified and then stored."""

from __future__ import annotations

from typing import Any

import torch

from ..blocks.call import Call
from ..blocks.dense import overlap
from ..blocks.operations import operations_for, owners_for
from ..blocks.resuming import Journal, patched_attention, patched_layers
from ..blocks.stash import Stash
from ..blocks.verification import NoRoom, Unverified, mismatch, shortened
from ..cache.region import SPARE_TRACES, Bucket, Region
from ..compiler import REJECTED, Binding, Program, Trace
from ..compiler.frame import Runner
from ..compiler.graph.numbers import numbers_tensor
from ..errors import Miss
from .failures import explained, failed, retire
from .paced import note_served
from .quick_way import open_lane, take_lane
from .run import Run

Way = Binding | Trace  # from a call to a bucket's graph


def run_live(run: Run, region: Region, call: Call) -> Any:
    """The block's result, or REJECTED if no live bucket serves the call. After a Miss its inputs are untouched."""
    for bucket in run.candidates(region, call):
        if bucket.program is None:
            if bucket.header.favourite and not bucket.opened:
                break  # it is worth a restore
            continue
        traces = [trace for trace in region.traces if trace.digest == bucket.header.graph]
        for binding in (trace.binding for trace in traces):
            if binding and binding not in bucket.bindings and binding.accepts(call.shared_frame):
                _bind(run, bucket, binding)
        ways: list[Way] = [*bucket.bindings, *traces]
        for way in ways:
            result = _use(run, region, bucket, bucket.program, way, call)
            if result is not REJECTED:
                return result
    return REJECTED


def _bind(run: Run, bucket: Bucket, binding: Binding) -> None:
    """So that no later process has to trace. The others stay, for other workflows and for workers not yet updated."""
    bucket.bindings = [binding, *bucket.bindings][: 2 * SPARE_TRACES]
    with run.meter.waiting():
        run.model.add_binding(bucket.header, binding)


def _use(run: Run, region: Region, bucket: Bucket, program: Program, way: Way, call: Call) -> Any:
    if bucket in run.setbacks.failed_buckets:
        raise Miss(run.setbacks.failed_buckets[bucket])
    if not way.accepts(call.shared_frame):
        return REJECTED
    numbers = bucket.numbers.get(way.numbers)
    if way.numbers and numbers is None:
        with call.host.process.unrecorded():
            numbers = bucket.numbers[way.numbers] = numbers_tensor(way.numbers, call.device)
    program = program.with_numbers(numbers)
    overwritten = {name: call.tensors[name] for name in way.overwrites.inputs.values()}
    for name, tensor in overwritten.items():
        if shared := [other for other, its in call.tensors.items() if its is not tensor and overlap(tensor, its)]:
            raise Miss(f"it overwrites {name}, which shares memory with {shared[0]}")
    # An unbacked graph was traced as if the batch were not 1, so batch 1 gets a check of its own.
    is_checked = (
        bucket.header.coverage.is_batch_1(call.shapes) in bucket.verified or bucket in run.setbacks.unverified_buckets
    )
    # A weight is compared with the host's instead.
    if region.is_block and not is_checked and (run.settings.verify or run.model.doubts(bucket.header)):
        _verify(run, region, bucket, program, way, call)
    # Even the last kernels can fail at sizes that they have never met.
    is_new = call.signature not in bucket.proven and not call.is_captured
    operations = operations_for(program.sites, call, run.unpack)
    may_be_quick = not (run.warming or torch.is_grad_enabled() or call.is_captured)
    lane = None
    if may_be_quick and isinstance(way, Binding):
        lane = open_lane(run, region, bucket, program, way, call, operations)
    if lane and not (is_new or bucket.unsaved):
        call.drop_frame()
        result = take_lane(run, [lane], call.block, call.forward, call.args, call.given_kwargs)
        if result is not REJECTED:
            note_served(run, region, bucket, call)
            return result
    stash = Stash(overwritten) if is_new else None
    journal, visit, owners = Journal(program.sites, is_new=is_new), call.visit(), owners_for(program.sites, call)
    attention = patched_attention(call.host, program.sites, call.options)
    operations = journal.watching(operations, patched_layers(call.host, owners), attention)
    try:
        result = _execute(way, call, lambda inputs: program([*inputs], operations, owners, visit))
    except Exception as error:
        if stash:
            stash.put_back(overwritten)
        journal.add_failure(error, visit)
        raise failed(run, region, bucket, call, error, journal, [*overwritten], is_undone=is_new) from None
    bucket.proven[call.signature] = True
    if bucket.unsaved:
        with run.meter.waiting(), run.meter.doing("storing", region):
            run.store.save(bucket)
    note_served(run, region, bucket, call)
    bucket.hits += 1
    if region.is_block:
        run.meter.count_compiled()
    return result


def _verify(run: Run, region: Region, bucket: Bucket, program: Program, way: Way, call: Call) -> None:
    def compiled(copy: Call) -> Any:
        if not way.accepts(copy.shared_frame):
            raise Unverified("it does not fit a copy of the call")
        operations, owners = operations_for(program.sites, copy, None), owners_for(program.sites, copy)
        result = _execute(way, copy, lambda inputs: program([*inputs], operations, owners, copy.visit()))
        bucket.proven[copy.signature] = True
        return result

    if call.is_captured:
        return
    call.drop_frame()
    try:
        with run.meter.waiting(), run.meter.doing("verifying", region), run.model.host.process.unrecorded():
            try:
                difference = mismatch(call, compiled)
            except NoRoom:
                shorter = shortened(call)
                if shorter is None or not bucket.header.coverage.covers(shorter.shapes):
                    raise
                difference = mismatch(shorter, compiled)
    except Unverified as cause:
        run.setbacks.unverified_buckets.add(bucket)
        run.record.note(f"The build of {region.name} ran unverified: {cause}. The next job tries again.")
        return
    except Exception as error:
        raise Miss(explained(run, region, bucket, call, error)) from None
    if difference:
        raise Miss(retire(run, region, bucket, difference))
    bucket.verified.add(bucket.header.coverage.is_batch_1(call.shapes))


def _execute(way: Way, call: Call, runner: Runner) -> Any:
    frame = call.shared_frame
    result = way.run(frame, runner)
    if result is REJECTED:
        raise Miss("the call changed while it was checked against its build")
    return call.result_from(frame, result, way.overwrites.inputs.values())
