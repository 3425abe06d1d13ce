"""Measures the model calls of a job, whatever compiles them."""

import contextlib
import itertools
import sys
import time

import torch
from torch.profiler import ProfilerActivity, profile

from .base import Node, around_sampling

measured = {}  # of the last job


def peak_bytes(work):
    """The most that torch's allocator on the CPU held during `work`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled, torch.no_grad():
        work()
    changes = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max())


def _figures(work, is_gpu, memory):
    if not memory:
        host, clock = time.thread_time(), time.perf_counter()
        work()
        host = time.thread_time() - host
        if is_gpu:
            torch.cuda.synchronize()
        return {"host": host, "seconds": time.perf_counter() - clock}
    if not is_gpu:
        return {"bytes": peak_bytes(work)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return {"bytes": torch.cuda.max_memory_allocated() - before}


class Measured(Node):
    """For each step: the sampling thread's CPU time and the time on the clock, or else the peak memory.

    With `beside_eager` each step is first taken past all wrappers, and so past any compile node.
    """

    def run(self, model, memory=False, beside_eager=False):
        def step(apply_model, call):
            def measure(prefix, function):
                results = []

                def work():
                    results.append(function(call["input"], call["timestep"], **call["c"]))

                for name, value in _figures(work, call["input"].is_cuda, memory).items():
                    measured.setdefault(prefix + name, []).append(value)
                return results[0]

            if beside_eager:
                measure("eager ", apply_model.__self__._apply_model)
            return measure("", apply_model)

        def afresh(_):
            measured.clear()
            return contextlib.nullcontext()

        model = around_sampling(model, afresh)
        model.set_model_unet_function_wrapper(step)
        return (model,)


class Counted(Node):
    """For each step, the calls of Python functions: what host time follows, but exact."""

    def run(self, model):
        def step(apply_model, call):
            calls = itertools.count()
            sys.setprofile(lambda frame, event, _: event == "call" and next(calls))
            try:
                return apply_model(call["input"], call["timestep"], **call["c"])
            finally:
                sys.setprofile(None)
                measured["calls"] = next(calls)

        model = model.clone()
        model.set_model_unet_function_wrapper(step)
        return (model,)


class PlainOverride(Node):
    """An attention override that changes nothing, and so costs what one like SageAttention's must."""

    def run(self, model):
        model = model.clone()
        options = model.model_options["transformer_options"]
        options["optimized_attention_override"] = lambda function, *args, **kwargs: function(*args, **kwargs)
        return (model,)


class RandomLora(Node):
    """Of rank 16, on each of the blocks' linear layers."""

    def run(self, model, seed=0, strength=1.0):
        from comfy.weight_adapter import LoRAAdapter

        generator, model, patches = torch.Generator().manual_seed(seed), model.clone(), {}
        for path, layer in model.model.named_modules():
            if "blocks." in path and hasattr(layer, "in_features"):
                shapes = (layer.out_features, 16), (16, layer.in_features)
                up, down = (torch.randn(shape, generator=generator) / shape[1] ** 0.5 / 2 for shape in shapes)
                patches[f"{path}.weight"] = LoRAAdapter(set(), (up, down, 8.0, None, None, None))
        model.add_patches(patches, strength)
        return (model,)
