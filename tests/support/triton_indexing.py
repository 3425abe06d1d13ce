"""Calls a toy at sizes around the limit of 32-bit indices, with no GPU, and prints what served each call as JSON.

No kernel runs, so the tensors are never touched and take no memory. The arguments are a store, and sizes like 2x4096.
"""

import json
import sys

import torch
from torch import nn

import shape_cache
from shape_cache.buckets.extent import extent

from . import absent_gpu

WIDTH = 1024


class Widens(nn.Module):
    """Its result is four times its input, so the arguments alone do not tell whether a call fits."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(4, WIDTH, dtype=torch.uint8), requires_grad=False)

    def forward(self, x):
        return x[:, :, None] * self.gains


def main(store, *sizes):
    launched, calls = [], []
    absent_gpu.install(lambda kernel, args: launched.append(absent_gpu.index_type(kernel)), binaries=True)
    for size in sizes:  # each as after a restart
        model = Widens()
        handle = shape_cache.compile(model, store, background=False, verify=False)
        launched.clear()
        model(torch.empty(*map(int, size.split("x")), WIDTH, dtype=torch.uint8))
        (run,) = handle.report()["runs"]
        (cache,) = handle._engine.caches.all()
        assert run["compiled_calls"], run["reasons"]
        (bucket,) = cache.live_buckets()
        calls.append({**run, "index_types": list(launched), "covers": extent(bucket.header)["covers"]})
    print(json.dumps(calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
