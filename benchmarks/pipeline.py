"""Measures one step of a diffusers Flux pipeline beside `compile_repeated_blocks`: host time, and speed on GGUF.

The part `speed` is for a GPU, with `--full-size`.
"""

import argparse
import copy
import itertools
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import peft
import torch
from figures import GGUF_TYPES, add_device_arguments, against_eager, print_table

sys.path.insert(0, str(Path(__file__).parents[1]))  # the package need not be installed
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import relative_error
from support.pipelines import flux_transformer

import shape_cache

DEEP = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8], "joint_attention_dim": 32}
WIDE = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 8, "joint_attention_dim": 64}


class Subject:
    """A pipeline on the transformer's weights, whose steps are timed, each after an eager one."""

    def __init__(self, transformer, side, tokens, steps, clock):
        shared = {id(weight): weight for weight in transformer.parameters()}
        self.pipe = diffusers.FluxPipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, copy.deepcopy(transformer, shared)
        )
        self.pipe.set_progress_bar_config(disable=True)
        place = {"device": transformer.device, "dtype": transformer.x_embedder.weight.dtype}
        config, generator = transformer.config, torch.Generator().manual_seed(0)
        shapes = {"prompt_embeds": (1, tokens, config.joint_attention_dim), "latents": (1, side**2 // 256, 64)}
        shapes["pooled_prompt_embeds"] = 1, config.pooled_projection_dim
        self.inputs = {name: torch.randn(shape, generator=generator).to(**place) for name, shape in shapes.items()}
        self.inputs |= {"height": side, "width": side, "num_inference_steps": steps, "output_type": "latent"}
        self.marks, self.clock, self.eager = [], clock, transformer
        self.pipe.transformer.register_forward_pre_hook(self.step_eagerly, with_kwargs=True)
        self.pipe.transformer.register_forward_hook(lambda *_: self.mark())

    def step_eagerly(self, _, args, kwargs):
        self.mark()
        self.eager(*args, **kwargs)
        self.mark()

    def mark(self):
        if self.clock is time.perf_counter and self.pipe.transformer.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(self.clock())

    def __call__(self):
        self.marks.clear()
        self.result = self.pipe(**self.inputs).images
        spans = [end - start for start, end in itertools.pairwise(self.marks)]
        return spans[1::3], spans[::3]


def compare(store, transformer, rounds, *job):
    eager, ours, peer = (Subject(transformer, *job) for _ in range(3))
    handle = shape_cache.compile(ours.pipe, store)
    torch._dynamo.reset()
    peer.pipe.transformer.compile_repeated_blocks()
    contenders = {"Shape Cache": ours, "compile_repeated_blocks": peer}
    for subject in (eager, ours, peer):
        subject()
    for _ in range(12):  # until its buckets are built, and have been timed
        handle.wait()
        ours()
        if (run := handle.report()["runs"][-1])["speed"] and not run["timed_calls"]:
            break
    errors = (f"{relative_error(subject.result, eager.result):.0e}" for subject in (ours, peer))
    print(f"  They differ from eager by {' and '.join(errors)}. Shape Cache: {run['summary']}", flush=True)
    seconds, cells = against_eager(contenders, rounds, inverse=job[-1] is time.perf_counter)
    handle.remove()
    return {"Eager, ms": f"{seconds * 1e3:.3g}", **cells}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="host, gguf or speed; all but speed by default")
    parser.add_argument("--types", nargs="+", choices=GGUF_TYPES, default=GGUF_TYPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--full-size", action="store_true")
    add_device_arguments(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"host", "gguf", "speed"}:
        parser.error(f"{', '.join(sorted(unknown))}: the parts are host, gguf and speed")
    parts, place = options.parts or ("host", "gguf"), (options.device, getattr(torch, options.dtype))
    sizes, job = ({}, (1024, 512, 4)) if options.full_size else (WIDE, (256, 16, 3))
    with tempfile.TemporaryDirectory() as store:
        if "speed" in parts:
            cells = compare(store, flux_transformer(sizes, *place), options.rounds, *job, time.perf_counter)
            print_table("Speed against eager", {"diffusers Flux": cells})
        rows = {}
        for name in options.types if "gguf" in parts else ():
            transformer = flux_transformer(sizes, *place, [name])
            rows[name] = compare(store, transformer, options.rounds, *job, time.perf_counter)
            layers = r".*blocks.*\.(to_[qkv]|to_out\.0|proj|proj_mlp|proj_out|net\.2)"
            transformer.add_adapter(peft.LoraConfig(r=16, target_modules=layers, init_lora_weights=False))
            rows[f"{name}, LoRA"] = compare(store, transformer.eval(), options.rounds, *job, time.perf_counter)
        if rows:
            print_table("Speed on GGUF against eager, diffusers", rows)
        if "host" in parts:
            torch.set_num_threads(1)  # or this thread would spin, waiting for others
            cells = compare(store, flux_transformer(DEEP, *place), options.rounds, 64, 16, 10, time.thread_time)
            print_table("Host time against eager", {"diffusers Flux": cells})


if __name__ == "__main__":
    main()
