"""Runs the editing trace and a steady test through a real ComfyUI, for each compile node that it has."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from figures import Figures, add_common_arguments, in_turn, median_and_spread, peak_memory
from host import comfyui_or_exit, flags, kjnodes
from support import relative_error
from support.comfy_server import Server, write_checkpoints
from support.workflows import EDITING_TRACE, compile_node, small, workflow

OURS = "Shape Cache"
CHARTED = ("Cold wait, s", "Wait after a restart, s", "Steady speed")
_KJ = {"backend": "inductor", "fullgraph": False, "mode": "default", "compile_transformer_blocks_only": True}
_KJ |= {"dynamo_cache_size_limit": 64, "debug_compile_keys": False}
CONTENDERS = {
    OURS: compile_node(background=True),
    "KJNodes static": ("TorchCompileModelAdvanced", _KJ | {"dynamic": "false"}),
    "KJNodes dynamic": ("TorchCompileModelAdvanced", _KJ | {"dynamic": "true"}),
    "Stock": ("TorchCompileModel", {"backend": "inductor"}),
}
# The small model, and the family of the full-size one.
MODELS = {
    "Flux": ("flux", "full-size Flux"),
    "Wan": ("wan", "full-size Wan"),
    "UNet": (small("one-level UNet"), "full-size SD1.5"),
}


class Bench:
    """One contender on one model. Its server starts with empty folders, and keeps them over a restart."""

    def __init__(self, server, model, node, options):
        self.server, self.model, self.node, self.options = server, model, node, options
        self.scale = 4 if options.full_size else 1
        self.errors, server.patience = [], 3600

    def running(self):
        folders = {name: self.server.folder / name for name in ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR")}
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
        # The stock node needs dynamic VRAM off, and can switch it off only for a model that came from a file.
        chosen = flags(self.options, dynamic_vram=self.node == CONTENDERS[OURS])
        return self.server.running(chosen, **{name: str(folder) for name, folder in folders.items()})

    def pair(self, size=(256, 256), scale=None, **edit):
        """The same job without the node and with it."""
        size = [side * (scale or self.scale) for side in size]
        eager, compiled = (workflow(self.model, *chain, size=size, **edit) for chain in ([], [self.node]))
        compiled["sampler"]["inputs"]["seed"] = eager["sampler"]["inputs"]["seed"]
        return eager, compiled

    def submit(self, nodes, eager=None):
        job = self.server.submit(nodes)
        if job.error:
            raise RuntimeError(job.error.get("exception_message", "cancelled"))
        if eager:
            self.errors.append(relative_error(job.latents["save"], eager.latents["save"]))
        return job

    def trace(self):
        """Seconds beyond eager, and the jobs. All eager jobs come first, so that no worker slows them."""
        self.submit(self.pair()[0])  # loads the model
        pairs = [self.pair(**edit) for edit in EDITING_TRACE]
        eager = [self.submit(nodes) for nodes, _ in pairs]
        self.started = time.monotonic()
        jobs = [self.submit(nodes, twin) for (_, nodes), twin in zip(pairs, eager, strict=True)]
        return sum(job.seconds for job in jobs) - sum(job.seconds for job in eager), jobs

    def steady_pair(self, turn):
        """Seconds of an eager job and of a compiled one. They take turns to go first."""
        plain, nodes = self.pair((512, 512), scale=max(self.scale // 2, 1), steps=self.options.steps)
        jobs = {name: self.submit(job) for name, job in in_turn({"eager": plain, "node": nodes}.items(), turn)}
        self.errors.append(relative_error(jobs["node"].latents["save"], jobs["eager"].latents["save"]))
        return jobs["eager"].seconds, jobs["node"].seconds

    def has_node(self):
        return bool(self.server.request(f"/object_info/{self.node[0]}"))

    def waits(self):
        figures = {}
        with self.running():
            if not self.has_node():
                raise RuntimeError("it is not installed in this ComfyUI, or does not load")
            with peak_memory(self.server.pid) as peak:
                figures["Cold wait, s"], jobs = self.trace()
                self.server.wait_for_builds()
            figures["All built after, s"] = time.monotonic() - self.started
            figures["Builds in the server"] = sum(job.builds for job in jobs)
            figures["Graphs built in all"] = self.server.graphs_on_disk()
            figures |= {"Server's peak memory, GB": peak["own"], "With workers and compilers, GB": peak["all"]}
            if self.options.device != "cpu":
                figures["Server's peak GPU memory, GB"] = self.server.request("/probe/gpu")["peak bytes"] / 1e9
        with self.running():
            figures["Wait after a restart, s"], jobs = self.trace()
            if self.node == CONTENDERS[OURS] and not all(job.compiled for job in jobs):
                raise RuntimeError(f"a job ran eagerly: {[job.reasons for job in jobs]}")
        return figures


def steady(benches, pairs):
    """Their servers run side by side and take turns, so that a slow minute of the machine hits all alike."""
    with contextlib.ExitStack() as servers:
        times = {}
        for name, bench in benches.items():
            servers.enter_context(bench.running())
            if bench.has_node():
                bench.steady_pair(0)  # may build
                bench.server.wait_for_builds()
                bench.steady_pair(0)  # may restore
                times[name] = []
        for turn in range(pairs):
            for name in in_turn(times, turn // 2):
                times[name].append(benches[name].steady_pair(turn))
    for name, seconds in times.items():
        speed, spread = median_and_spread([eager / compiled for eager, compiled in seconds])
        eager = statistics.median(eager for eager, _ in seconds)
        figures = {"Steady speed": speed, "Its 95% interval, ±": spread, "Steady eager job, s": eager}
        yield name, figures | {"Largest error": max(benches[name].errors)}


def measure(title, benches, options, figures):
    for name, bench in {} if options.steady_only else list(benches.items()):
        try:
            figures.add(title, name, bench.waits())
        except RuntimeError as error:
            print(f"  {title}, {name} failed: {error}", flush=True)
            del benches[name]
    # Several full-size models do not fit one GPU.
    for group in [{name: bench} for name, bench in benches.items()] if options.full_size else [benches]:
        for name, measured in steady(group, options.pairs):
            figures.add(title, name, measured)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=int, default=2, help="of a steady job")
    parser.add_argument("--steady-only", action="store_true", help="leave out the editing trace")
    options = parser.parse_args()
    comfyui, figures = comfyui_or_exit(), Figures()
    with tempfile.TemporaryDirectory() as name:
        checkpoints = write_checkpoints(comfyui, Path(name) / "models")
        for round in range(options.repeats):
            for title in options.models:
                model = small(MODELS[title][1], dtype=options.dtype) if options.full_size else MODELS[title][0]
                with tempfile.TemporaryDirectory() as folder:
                    benches = {}
                    for number, contender in enumerate(in_turn(options.contenders, round)):
                        peers = kjnodes(comfyui) * contender.startswith("KJ")
                        server = Server(comfyui, Path(folder) / str(number), checkpoints, peers=peers)
                        benches[contender] = Bench(server, model, CONTENDERS[contender], options)
                    measure(title, benches, options, figures)
            print(f"\nAfter round {round + 1}:", *map(figures.table, options.models), sep="\n\n", flush=True)
            figures.draw(options.chart, CHARTED[-1:] if options.steady_only else CHARTED)


if __name__ == "__main__":
    main()
