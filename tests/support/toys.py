"""Toy models, and a harness that compiles one and checks every call against an eager copy."""

import copy
import json
import os
import subprocess
import sys
import tempfile
import textwrap

import torch
from torch import nn

import shape_cache
from shape_cache.compiler import Program

from . import relative_error
from .outcome import Outcome
from .probe_pack.counting import counts
from .speed import PYTHON_PATH

WIDTH = 16
STATIC = {"dynamic": False, "unbacked": False}
NEVER_BUILD = {"freeze_after_warmup": True, "warmup_runs": 0}
SHARING_HEADERS = {"TMPDIR": tempfile.gettempdir()}  # for a new process that compiles C++


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.gain = 0.5

    def mix(self, x, context):
        return self.down(torch.tanh(self.up(x + context.mean(1, keepdim=True))))

    def forward(self, x, context):
        return x + self.gain * self.mix(x, context)


class Plain(nn.Module):
    """It needs no C++ kernel, so a new process builds it quickly."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.first, self.second = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x, context):
        return self.second(self.first(x))


class Overwrites(Block):
    def forward(self, x, context):
        x += self.mix(x, context)
        return x


class TooLargeForAWorker(Block):
    def __setstate__(self, state):
        if sys.argv[0].endswith("entry.py"):
            raise MemoryError
        super().__setstate__(state)


class Numbered(Block):
    number = 1

    def forward(self, x, context):
        return super().forward(x, context) if self.number > 0 else x


class Toy(nn.Module):
    def __init__(self, block=Block, width=WIDTH):
        super().__init__()
        self.stack = nn.ModuleList(block(width) for _ in range(2))

    def forward(self, x, context, **extra):
        for block in self.stack:
            x = block(x, context, **extra)
        return x


def toy_inputs(batch=1, tokens=6, prompt=4, **options):
    return torch.randn(batch, tokens, WIDTH, **options), torch.randn(batch, prompt, WIDTH, **options)


class Compiled:
    """A second one on the same store shares nothing in memory with the first, as after a restart."""

    def __init__(self, store, model=None, eager=None, **settings):
        self.model = (Toy() if model is None else model).eval()
        self.eager = copy.deepcopy(self.model) if eager is None else eager
        self.handle = shape_cache.compile(self.model, store, **{"background": False, **settings})

    def both(self):
        return [*self.model.stack, *self.eager.stack]

    def regions(self):
        return [region for cache in self.handle._engine.caches.all() for region in cache._regions.values()]

    def __call__(self, batch=1, tokens=6, prompt=4, **extra):
        return self.call(*toy_inputs(batch, tokens, prompt), **extra)

    def call(self, *args, bound=1e-4, **kwargs):
        before = counts()
        results = []
        for model in (self.model, self.eager):
            with torch.no_grad(), torch.random.fork_rng():
                result = model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            results.append(getattr(result, "sample", result))
        assert relative_error(*results) < bound
        work = {name: count - before[name] for name, count in counts().items()}
        return Outcome(self.handle.report()["runs"][-1:], **work)


def spoil(monkeypatch, change):
    """Passes the results of every built graph through `change`."""
    run = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: change(run(*given)))


def in_new_process(script, folder, around=(), **environment):
    """Runs a script that sets `job`, with this module's names, and with empty Inductor and temporary folders.

    `around` is a command that runs the rest of its arguments.
    """
    lines = ("from support.toys import *", textwrap.dedent(script), "print(json.dumps(vars(job)))")
    environment = {
        **{name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"},
        "PYTHONPATH": PYTHON_PATH,
        "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=folder),
        "TMPDIR": tempfile.mkdtemp(dir=folder),
        **environment,
    }
    command = [*around, sys.executable, "-c", "\n".join(lines)]
    return Outcome(**json.loads(subprocess.check_output(command, env=environment, cwd=folder)))
