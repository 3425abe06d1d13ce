"""Sets Shape Cache beside `torch.compile` and `compile_repeated_blocks` on diffusers' Flux. It needs no ComfyUI."""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from figures import Figures, add_common_arguments, in_turn, peak_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import relative_error
from support.pipelines import flux_transformer
from support.probe_pack.counting import counts
from support.workflows import EDITING_TRACE

CONTENDERS = ("Shape Cache", "compile_repeated_blocks", "torch.compile")
SMALL = {"num_layers": 4, "num_single_layers": 8, "num_attention_heads": 2, "joint_attention_dim": 64}


class Subject:
    """A model and its compiled twin, on the same weights, in a process of their own."""

    def __init__(self, contender, store, options):
        import shape_cache

        self.options, self.scale, self.errors = options, 4 if options.full_size else 1, []
        self.place = {"device": options.device, "dtype": getattr(torch, options.dtype)}
        self.eager = flux_transformer({} if options.full_size else SMALL, **self.place)
        self.model = copy.deepcopy(self.eager, {id(weight): weight for weight in self.eager.parameters()})
        self.handle = None
        if contender == "Shape Cache":
            self.handle = shape_cache.compile(self.model, store)
        elif contender == "torch.compile":
            self.model.compile()
        else:
            self.model.compile_repeated_blocks(fullgraph=True)

    def inputs(self, size=(256, 256), batch=1, tokens=64, cfg=1.0, scale=None):
        config, batch = self.eager.config, batch * (1 + (cfg > 1))
        image = size[0] * size[1] * (scale or self.scale) ** 2 // 256
        shapes = {"hidden_states": (batch, image, 64), "timestep": (batch,), "img_ids": (image, 3)}
        shapes |= {"encoder_hidden_states": (batch, tokens, config.joint_attention_dim), "txt_ids": (tokens, 3)}
        shapes["pooled_projections"] = batch, config.pooled_projection_dim
        return {name: torch.rand(shape, **self.place) for name, shape in shapes.items()}

    def timed(self, model, inputs, expected=None):
        start = time.perf_counter()
        with torch.inference_mode():
            result = [model(**inputs).sample.cpu() for _ in range(2)][-1]  # two steps; the copy waits for a GPU
        seconds = time.perf_counter() - start
        if expected is not None:
            self.errors.append(relative_error(result, expected))
        return seconds, result

    def trace(self):
        jobs = [self.inputs(**edit) for edit in EDITING_TRACE]
        _, *eager = (self.timed(self.eager, inputs) for inputs in (jobs[0], *jobs))
        pairs = zip(jobs, eager, strict=True)
        return sum(self.timed(self.model, inputs, result)[0] - seconds for inputs, (seconds, result) in pairs)

    def cold(self):
        with peak_memory(os.getpid()) as peak:
            figures = {"Cold wait, s": self.trace(), "Builds in the process": counts()["builds"]}
            if self.handle:
                self.handle.wait()
        return figures | {"Peak memory, GB": peak["own"], "With workers and compilers, GB": peak["all"]}

    def restarted(self):
        wait, inputs, speeds = self.trace(), self.inputs((512, 512), scale=max(self.scale // 2, 1)), []
        for _ in range(1 + self.options.pairs):
            seconds, result = self.timed(self.eager, inputs)
            speeds.append(seconds / self.timed(self.model, inputs, result)[0])
        if self.handle and any(run["eager_calls"] for run in self.handle.report()["runs"]):
            sys.exit(f"A job ran eagerly: {self.handle.report()['runs'][-1]['reasons']}")
        steady = statistics.median(speeds[1:])
        return {"Wait after a restart, s": wait, "Steady speed": steady, "Largest error": max(self.errors)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        contender, phase, store = options.one
        return print(json.dumps(getattr(Subject(contender, store, options), phase)()))
    figures = Figures()
    for round in range(options.repeats):
        for contender in in_turn(options.contenders, round):
            with tempfile.TemporaryDirectory() as folder:
                environment = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
                measured = {}
                for phase in ("cold", "restarted"):
                    command = [sys.executable, *sys.argv, "--one", contender, phase, f"{folder}/store"]
                    measured |= json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
            figures.add("diffusers Flux", contender, measured)
    print(f"\n{figures.table('diffusers Flux')}")
    figures.draw(options.chart, ("Cold wait, s", "Wait after a restart, s", "Steady speed"))


if __name__ == "__main__":
    main()
