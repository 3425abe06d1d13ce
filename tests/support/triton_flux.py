"""Runs Flux's double block through Triton kernels with no GPU, and prints what each job did as JSON.

One process builds a bucket on the sixth GPU, and another restores it on the first.
The arguments are ComfyUI's folder and one to work in.
"""

import copy
import functools
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from . import absent_gpu, comfy_blocks, relative_error
from .interpreter import interpret
from .probe_pack.counting import counts
from .versions import UNBACKED

WIDTH, HEADS = 32, 2
launched = []


def launch(kernel, args):
    launched.append(absent_gpu.index_type(kernel))
    absent_gpu.named.add(kernel.device_props.index)
    interpret(kernel, args)


def new_model():
    from comfy.ldm.flux.layers import DoubleStreamBlock

    torch.manual_seed(0)
    model = comfy_blocks.Repeated(lambda: DoubleStreamBlock(WIDTH, HEADS, 2.0, qkv_bias=True, **comfy_blocks.layers()))
    for weight in model.parameters():
        weight.normal_(std=0.3)
    return model


def job(model, handle, batch, tokens, prompt):
    from comfy import ops

    arguments = {
        "img": torch.randn(batch, tokens, WIDTH),
        "txt": torch.randn(batch, prompt, WIDTH),
        "vec": torch.randn(batch, WIDTH),
        "pe": torch.randn(batch, 1, tokens + prompt, WIDTH // HEADS // 2, 2, 2),
        "transformer_options": {},
    }
    eager, before = new_model(), counts()
    launched.clear(), absent_gpu.named.clear()
    with torch.inference_mode():
        given = copy.deepcopy(arguments)
        with mock.patch.object(
            ops, "scaled_dot_product_attention", wraps=ops.scaled_dot_product_attention
        ) as attention:
            results = model(**given)
        expected = eager(**arguments)
    pairs = zip((*results, given["img"], given["txt"]), (*expected, arguments["img"], arguments["txt"]), strict=True)
    work = {name: count - before[name] for name, count in counts().items()}
    shared = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    return {
        "outcome": {"runs": handle.report()["runs"][-1:], **work},
        "error": max(relative_error(*pair) for pair in pairs),
        "gpus": sorted(absent_gpu.named),
        "files": [path.relative_to(shared).as_posix() for path in shared.rglob("*") if path.is_file()],
        "index_types": list(launched),
        "queries_by_token": [call.args[0].transpose(1, 2).is_contiguous() for call in attention.call_args_list],
    }


@functools.cache
def set_up(comfyui):
    absent_gpu.install(launch, binaries=True)
    comfy_blocks.load(comfyui)


def jobs(comfyui, folder, sizes, settings, index=0):
    set_up(comfyui)
    absent_gpu.GPU = torch.device("cuda", index)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = shared = tempfile.mkdtemp(dir=folder)
    os.environ["TRITON_CACHE_DIR"] = str(Path(shared, "users-triton"))
    model = new_model()
    handle = comfy_blocks.compiled(model, Path(folder, "store"), verify=False, **settings)
    return [job(model, handle, *size) for size in sizes]


def main(comfyui, folder):
    set_up(comfyui)
    new_model()
    # A fork spares the imports. Nothing that the builder compiles or sets reaches this process but through the store.
    processes = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(1, processes) as builder:
        built = builder.submit(jobs, comfyui, folder, [(2, 12, 5)], {}, 5).result()
    frozen = {"freeze_after_warmup": True, "warmup_runs": 0}
    restored = jobs(comfyui, folder, [(1 if UNBACKED else 2, 20, 7), (3, 9, 4)], frozen)
    print(json.dumps([*built, *restored]))


if __name__ == "__main__":
    main(*sys.argv[1:])
