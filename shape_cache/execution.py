"""The long way through a live bucket. On its first use the bucket is verified and then stored."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .call import Call
from .compiler import REJECTED, Binding, Operation, Program, Trace
from .errors import Miss
from .failures import explained, failed, retire
from .lanes import open_lane, take_lane
from .layout import overlap
from .leaves import map_leaves
from .making import blobs_of
from .model import refused_by_store
from .region import Bucket, Region
from .run import Run
from .serving import Visit, operations_for, owners_for
from .stash import Stash
from .timing import note_served
from .verification import NoRoom, Unverified, mismatch, shortened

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
    bucket.bindings = [binding, *bucket.bindings]
    with run.meter.waiting():
        run.model.add_binding(bucket.header, binding)


def _use(run: Run, region: Region, bucket: Bucket, program: Program, way: Way, call: Call) -> Any:
    if bucket in run.failed_buckets:
        raise Miss(run.failed_buckets[bucket])
    if not way.accepts(call.shared_frame):
        return REJECTED
    overwritten = {name: call.tensors[name] for name in way.overwrites.inputs.values()}
    for name, tensor in overwritten.items():
        if shared := [other for other, its in call.tensors.items() if its is not tensor and overlap(tensor, its)]:
            raise Miss(f"it overwrites {name}, which shares memory with {shared[0]}")
    # An unbacked graph was traced as if the batch were not 1, so batch 1 gets a check of its own.
    is_checked = (call.batch == 1) in bucket.verified or bucket in run.unverified_buckets
    if run.settings.verify and region.is_block and not is_checked:  # a weight is compared with the host's instead
        _verify(run, region, bucket, program, way, call)
    # Even the last kernels can fail at sizes that they have never met.
    is_new = call.signature not in bucket.proven and not call.is_captured
    operations = operations_for(program.sites, call, run)
    may_be_quick = not (run.warming or torch.is_grad_enabled() or call.is_captured)
    lane = open_lane(run, region, bucket, way, call, operations) if may_be_quick and isinstance(way, Binding) else None
    if lane and not (is_new or bucket.unsaved):
        call.drop_frame()
        result = take_lane(run, [lane], call.block, call.forward, call.args, call.given_kwargs)
        if result is not REJECTED:
            note_served(run, region, bucket, call)
            return result
    stash = Stash(overwritten) if is_new else None
    try:
        # Triton kernels are tuned at their first launch.
        with run.unrecorded() if bucket.unsaved and not bucket.verified else contextlib.nullcontext():
            result = _execute(program, operations, way, call)
    except Exception as error:
        if stash:
            stash.put_back(overwritten)
        raise failed(run, region, bucket, call, error, can_undo=is_new or not overwritten) from None
    bucket.prove(call)
    if bucket.unsaved:
        _save(run, region, bucket, program)
    note_served(run, region, bucket, call)
    bucket.hits += 1
    if region.is_block:
        run.meter.count_compiled()
    return result


def _verify(run: Run, region: Region, bucket: Bucket, program: Program, way: Way, call: Call) -> None:
    def compiled(copy: Call) -> Any:
        if not way.accepts(copy.shared_frame):
            raise Unverified("torch's guards reject a copy of the call")
        result = _execute(program, operations_for(program.sites, copy, None), way, copy)
        bucket.prove(copy)
        return result

    def compared(call: Call) -> str | None:
        difference = mismatch(call, compiled)
        # A quantised layer computes with a LoRA in full precision when it is paged in, and rounded after that.
        return mismatch(call, compiled) if difference and call.host.manages_weights else difference

    if call.is_captured:
        return
    call.drop_frame()
    try:
        with run.meter.waiting(), run.doing("verifying", region), run.unrecorded():
            try:
                difference = compared(call)
            except NoRoom:
                shorter = shortened(call)
                if shorter is None or not bucket.header.coverage.covers(shorter.shapes):
                    raise
                difference = compared(shorter)
    except Unverified as cause:
        run.unverified_buckets.add(bucket)
        run.note(f"The bucket of {region.name} ran unverified: {cause}. The next job tries again.")
        return
    except Exception as error:
        raise Miss(explained(run, region, bucket, call, error)) from None
    if difference:
        raise Miss(retire(run, region, bucket, difference))
    bucket.verified.add(call.batch == 1)


def _execute(program: Program, operations: list[Operation], way: Way, call: Call) -> Any:
    frame, owners = call.shared_frame, owners_for(program.sites, call)
    visit = Visit(call.block, call.options, call.args, call.kwargs)
    result = way.run(frame, lambda inputs: program([*inputs], operations, owners, visit))
    if result is REJECTED:
        raise Miss("torch's guards reject a call that they had accepted")
    for name in way.overwrites.inputs.values():
        if frame.tensors[name].data_ptr() != call.tensors[name].data_ptr():  # the frame had a copy
            call.tensors[name].copy_(frame.tensors[name])
        elif not call.tensors[name].is_inference():
            torch.autograd.graph.increment_version(call.tensors[name])
    originals = {id(frame.tensors[name]): tensor for name, tensor in call.tensors.items()}
    return map_leaves(result, "", lambda _, leaf: originals.get(id(leaf), leaf))


def _save(run: Run, region: Region, bucket: Bucket, program: Program) -> None:
    bucket.unsaved = False
    try:
        with run.meter.waiting(), run.doing("storing", region):
            if problem := run.model.keep(bucket.header, blobs_of(program, next(iter(bucket.bindings), None))):
                run.note(problem)
    except Exception as error:
        run.note(refused_by_store(bucket.header, error))
