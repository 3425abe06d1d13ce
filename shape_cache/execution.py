"""Runs a call through a live bucket. On its first use the bucket is verified and then stored."""

from __future__ import annotations

import contextlib
import functools
import logging
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .compiler import REJECTED, Binding, Frame, Program, Trace, raised_outside_graph, serving
from .errors import Miss, Unrepeatable, summary
from .leaves import map_leaves
from .making import blobs_of
from .model import refused_by_store
from .region import Bucket, Region
from .run import Run
from .serving import serve
from .verification import Unverified, mismatch

log = logging.getLogger("shape_cache")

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
    frame = call.shared_frame
    if bucket in run.failed_buckets:
        raise Miss(run.failed_buckets[bucket])
    started = False
    try:
        # An unbacked graph was traced as if the batch were not 1, so batch 1 gets a check of its own.
        if run.settings.verify and (call.batch == 1) not in bucket.verified and bucket not in run.unverified_buckets:
            if not way.accepts(frame):
                return REJECTED
            _verify(run, region, bucket, program, way, call)
        started = True
        # Triton kernels are tuned at their first launch.
        with call.host.unrecorded() if bucket.unsaved and not bucket.verified else contextlib.nullcontext():
            result = _execute(program, way, call, frame)
    except Exception as error:
        if call.host.must_raise(error):
            raise
        reason = str(error) if isinstance(error, Miss) else _set_aside(run, region, bucket, error)
        if started and not all(map(call.host.can_repeat, call.twin.layers.values())):
            raise Unrepeatable(
                f"Shape Cache stopped the job in {region.name}: {reason}. Running the block again would apply a LoRA "
                "twice. Bypass the Compile node for this workflow."
            ) from error
        raise Miss(reason) from None
    if result is REJECTED:
        return result
    if bucket.unsaved:
        _save(run, region, bucket, program)
    bucket.hits += 1
    run.meter.count(compiled=True)
    return result


def _verify(run: Run, region: Region, bucket: Bucket, program: Program, way: Way, call: Call) -> None:
    def compiled(copy: Call) -> Any:
        result = _execute(program, way, copy, copy.frame())
        if result is REJECTED:
            raise Unverified("torch's guards reject a copy of the call")
        return result

    if call.is_captured:
        return
    try:
        with run.meter.waiting(), run.doing("verifying", region), call.host.unrecorded():
            difference = mismatch(call, compiled, way.overwrites.inputs.values())
            if difference and call.host.manages_weights:
                # A quantised layer computes with a LoRA in full precision when it is paged in, and rounded after that.
                difference = mismatch(call, compiled, way.overwrites.inputs.values())
    except Unverified as cause:
        run.unverified_buckets.add(bucket)
        run.note(f"The bucket of {region.name} ran unverified: {cause}. The next job tries again.")
        return
    if difference:
        raise Miss(_retire(run, region, bucket, difference))
    bucket.verified.add(call.batch == 1)


def _execute(program: Program, way: Way, call: Call, frame: Frame) -> Any:
    overwritten = way.overwrites.inputs.values()
    for name in overwritten:
        if other := _sharing_memory(call, name):
            if not way.accepts(frame):
                return REJECTED
            raise Miss(f"it overwrites {name}, which shares memory with {other}")
    with serving(functools.partial(serve, call)):
        result = way.run(frame, program)
    if result is REJECTED:
        return result
    for name in overwritten:
        if frame.tensors[name].data_ptr() != call.tensors[name].data_ptr():  # the frame had a copy
            call.tensors[name].copy_(frame.tensors[name])
        elif not call.tensors[name].is_inference():
            torch.autograd.graph.increment_version(call.tensors[name])
    originals = {id(frame.tensors[name]): tensor for name, tensor in call.tensors.items()}
    return map_leaves(result, "", lambda _, leaf: originals.get(id(leaf), leaf))


def _sharing_memory(call: Call, name: str) -> str | None:
    tensor = call.tensors.get(name)
    if tensor is None:  # the trace is of a call with other arguments
        return None
    start, end = _extent(tensor)
    for other_name, other in call.tensors.items():
        if other is not tensor and other.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
            other_start, other_end = _extent(other)
            if other_start < end and start < other_end:
                return other_name
    return None


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _set_aside(run: Run, region: Region, bucket: Bucket, error: Exception) -> str:
    """For this run only, since the cause may be the job's. A bucket that has never run may blame its unbacked batch."""
    reason = run.failed_buckets[bucket] = f"its bucket failed when it ran ({summary(error)})"
    if bucket.header.coverage.unbacked and not raised_outside_graph(error):
        if run.is_first_trial(bucket):
            _retire(run, region, bucket, reason)
        elif bucket.unsaved:
            with region.lock:
                region.backed_because = f"with an unbacked one {reason}"
                region.drop(bucket)
    return reason


def _retire(run: Run, region: Region, bucket: Bucket, difference: str) -> str:
    reason = f"its bucket was retired, because {difference}"
    log.warning(
        "Shape Cache retired a bucket of %s, because %s. The job keeps eager's result.", region.name, difference
    )
    with region.lock:
        region.drop(bucket)
        run.model.retire(bucket.header, f"A stored bucket of {region.name} was retired, because {difference}.")
        if bucket.header.coverage.unbacked:  # worth one more build
            region.backed_because = f"with an unbacked one {difference}"
            if run.is_first_trial(bucket):
                run.warm_up_again()
        else:
            region.retired = [*region.retired, (Bucket(bucket.header, bindings=bucket.bindings), reason)]
            for trace in region.traces:
                if trace.digest == bucket.header.graph:
                    trace.failure = reason
    return reason


def _save(run: Run, region: Region, bucket: Bucket, program: Program) -> None:
    bucket.unsaved = False
    try:
        with run.meter.waiting(), run.doing("storing", region):
            if problem := run.model.keep(bucket.header, blobs_of(program, next(iter(bucket.bindings), None))):
                run.note(problem)
    except Exception as error:
        run.note(refused_by_store(bucket.header, error))
