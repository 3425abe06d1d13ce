"""Kernel launches and bytes moved in one step, from CUDA code that is generated for an H100. It needs no GPU.

The blocks are ComfyUI's own, at their real widths, in bfloat16, with resident weights and PyTorch attention.
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the same count on every machine

import torch
from host import comfyui_or_exit
from launches import Launches, describe_triton_launches, unnoticed_by
from support import absent_gpu, comfy_blocks

DTYPE = torch.bfloat16
CALLS = 3  # by the last, nothing is left to build or to prepare


@dataclass
class Case:
    title: str
    depth: int
    block: Callable
    arguments: Callable


def cases():
    from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock
    from comfy.ldm.modules.attention import BasicTransformerBlock
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
    from comfy.ldm.wan.model import WanAttentionBlock

    def values(**shapes):
        return {name: torch.empty(shape, dtype=DTYPE) for name, shape in shapes.items()}

    layers = comfy_blocks.layers(DTYPE)
    flux = {"pe": torch.empty(1, 1, 4608, 64, 2, 2), **values(vec=(1, 3072))}
    wan = {"freqs": torch.empty(1, 32760, 1, 64, 2, 2), "context_img_len": None}
    return {
        "flux-double": Case(
            "Flux, 1024x1024: 19 double blocks",
            19,
            lambda: DoubleStreamBlock(3072, 24, 4.0, qkv_bias=True, **layers),
            lambda: {**values(img=(1, 4096, 3072), txt=(1, 512, 3072)), **flux, "transformer_options": {}},
        ),
        "flux-single": Case(
            "Flux, 1024x1024: 38 single blocks",
            38,
            lambda: SingleStreamBlock(3072, 24, **layers),
            lambda: {**values(x=(1, 4608, 3072)), **flux, "transformer_options": {}},
        ),
        "wan": Case(
            "Wan 14B, 832x480, 81 frames: 40 blocks",
            40,
            lambda: WanAttentionBlock(
                "t2v_cross_attn", 5120, 13824, 40, cross_attn_norm=True, operation_settings=layers
            ),
            lambda: {
                **values(x=(1, 32760, 5120), e=(1, 6, 5120), context=(1, 512, 5120)),
                **wan,
                "transformer_options": {},
            },
        ),
        "sdxl-transformer": Case(
            "SDXL, 1024x1024, batch 2: 60 transformer blocks of width 1280",
            60,
            lambda: BasicTransformerBlock(1280, 20, 64, context_dim=2048, **layers),
            lambda: {**values(x=(2, 1024, 1280), context=(2, 77, 2048)), "transformer_options": {}},
        ),
        "sdxl-residual": Case(
            "SDXL, 1024x1024, batch 2: 17 residual blocks, all taken as of width 640",
            17,
            lambda: ResBlock(640, 1280, 0.0, **layers),
            lambda: values(x=(2, 640, 64, 64), emb=(2, 1280)),
        ),
    }


@contextlib.contextmanager
def eager(model):
    yield


@contextlib.contextmanager
def shape_cache(model):
    with tempfile.TemporaryDirectory() as store:
        handle = comfy_blocks.compiled(model, store, verify=False)
        with handle.run(), unnoticed_by(comfy_blocks.pack("shape_cache.compiler").Trace):
            yield
        (run,) = handle.report()["runs"]
    if (run["built"], run["compiled_calls"]) != (1, CALLS):
        raise SystemExit(f"Shape Cache did not serve the block from one bucket: {run['reasons']}")


def kjnodes(dynamic):
    """What its TorchCompileModelAdvanced does to each block. `dynamic` is off by default."""

    @contextlib.contextmanager
    def contender(model):
        torch._dynamo.reset()
        # A graph break, which could only come from the absent GPU, must stop the count rather than add to it.
        model.blocks[0] = torch.compile(model.blocks[0], dynamic=dynamic, fullgraph=True)
        yield

    return contender


CONTENDERS = {
    "Eager": eager,
    "Shape Cache": shape_cache,
    "KJNodes": kjnodes(dynamic=False),
    "KJNodes, dynamic": kjnodes(dynamic=True),
}


def launches_of(case, contender, launches):
    """Those of a block's last call."""
    model = comfy_blocks.Repeated(case.block)
    with contender(model), torch.inference_mode():
        for _ in range(CALLS):
            arguments, launches.seen = case.arguments(), []
            with launches:
                model(**arguments)
    return launches.seen


def table(rows):
    lines = [f"| One step | | {' | '.join(CONTENDERS)} |", "|---" * (len(CONTENDERS) + 2) + "|"]
    for case, found in rows:
        counts = (str(case.depth * len(seen)) for seen in found)
        gigabytes = (f"{case.depth * sum(launch.bytes for launch in seen) / 1e9:.2f}" for seen in found)
        lines += [f"| {case.title} | launches | {' | '.join(counts)} |", f"| | GB moved | {' | '.join(gigabytes)} |"]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", nargs="*", help="such as flux-double or wan; all by default")
    parser.add_argument("--list", action="store_true", help="print each launch of one block")
    options, launches = parser.parse_args(), Launches()
    absent_gpu.install(launches.triton, binaries=False)
    describe_triton_launches()
    comfy_blocks.load(comfyui_or_exit())
    known, rows = cases(), []
    if unknown := set(options.blocks) - known.keys():
        parser.error(f"{', '.join(sorted(unknown))}: the blocks are {', '.join(known)}")
    for case in map(known.get, options.blocks or known):
        rows.append((case, []))
        for name, contender in CONTENDERS.items():
            seen = launches_of(case, contender, launches)
            rows[-1][1].append(seen)
            print(f"  {case.title}, {name}: {len(seen)} launches a block", flush=True)
            for launch in seen if options.list else ():
                print(f"    {launch.bytes / 1e6:10.3f} MB  {launch.name}")
    print(f"\n{table(rows)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        os.environ["SHAPE_CACHE_MEASURE"] = "false"  # or some calls would run eagerly, in order to be timed
        main()
