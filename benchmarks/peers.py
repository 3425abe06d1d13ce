"""Runs the editing trace and a steady test through a real ComfyUI, for each compile node that it has."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from figures import Figures, add_common_arguments, in_turn, peak_memory
from host import comfyui_or_exit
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
        device, _, index = self.options.device.partition(":")
        # The stock node needs dynamic VRAM off, and can switch it off only for a model that came from a file.
        flags = ["--cpu"] if device == "cpu" else ["--cuda-device", index or "0", "--disable-dynamic-vram"]
        flags.append(
            {"float32": "--fp32-unet", "float16": "--fp16-unet", "bfloat16": "--bf16-unet"}[self.options.dtype]
        )
        folders = {name: self.server.folder / name for name in ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR")}
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
        return self.server.running(flags, **{name: str(folder) for name, folder in folders.items()})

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

    def steady(self):
        times = []
        for _ in range(1 + self.options.pairs):  # the first may build
            plain, nodes = self.pair((512, 512), scale=max(self.scale // 2, 1), steps=self.options.steps)
            eager = self.submit(plain)
            times.append((eager.seconds, self.submit(nodes, eager).seconds))
        return {
            "Steady speed": statistics.median(eager / compiled for eager, compiled in times[1:]),
            "Steady eager job, s": statistics.median(eager for eager, _ in times[1:]),
        }

    def measure(self):
        figures = {}
        with self.running():
            if not self.server.request(f"/object_info/{self.node[0]}"):
                return None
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
            figures |= self.steady()
        return figures | {"Largest error": max(self.errors)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=int, default=2, help="of a steady job")
    options = parser.parse_args()
    comfyui, figures = comfyui_or_exit(), Figures()
    packs = [path for path in (comfyui / "custom_nodes").iterdir() if "kjnodes" in path.name.lower()]
    with tempfile.TemporaryDirectory() as name:
        checkpoints = write_checkpoints(comfyui, Path(name) / "models")
        for round in range(options.repeats):
            for title in options.models:
                model = small(MODELS[title][1], dtype=options.dtype) if options.full_size else MODELS[title][0]
                for contender in in_turn(options.contenders, round):
                    with tempfile.TemporaryDirectory() as folder:
                        server = Server(comfyui, Path(folder), checkpoints, peers=packs * contender.startswith("KJ"))
                        try:
                            measured = Bench(server, model, CONTENDERS[contender], options).measure()
                        except RuntimeError as error:
                            print(f"  {title}, {contender} failed: {error}", flush=True)
                            continue
                    if measured:
                        figures.add(title, contender, measured)
                    else:
                        print(f"  {contender} is not installed in {comfyui}, or does not load.")
            print(f"\nAfter round {round + 1}:", *map(figures.table, options.models), sep="\n\n", flush=True)
            figures.draw(options.chart, CHARTED)


if __name__ == "__main__":
    main()
