"""Measures, through a real ComfyUI, how long jobs wait beyond eager: cold, on later edits, and on a new install."""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from host import comfyui_or_exit
from support.comfy_server import Server, write_checkpoints
from support.workflows import EDITING_TRACE, bypassed, compile_node, submit_checked, workflow

STEADY_JOBS = 7


def wait(job):
    return job.seconds - job.bypassed.seconds


def measure(comfyui, models, model, folder):
    """Both servers start with empty Inductor and temporary folders. Each loads its model before it is timed."""

    def start(server):
        return server.running(TMPDIR=tempfile.mkdtemp(dir=folder))

    first, second = (Server(comfyui, folder / name, models) for name in ("first", "second"))
    with start(first):
        first.submit(bypassed(workflow(model)))
        cold, *edits = (submit_checked(first, workflow(model, compile_node(), **edit)) for edit in EDITING_TRACE)
        steady = [
            submit_checked(first, workflow(model, compile_node(), size=(512, 512), steps=4)) for _ in range(STEADY_JOBS)
        ]
    shutil.copytree(first.store, second.store)
    with start(second):
        second.submit(bypassed(workflow(f"{model}-finetune")))
        moved = submit_checked(second, workflow(f"{model}-finetune", compile_node(), size=(320, 192)))
    jobs = [cold, *edits, *steady, moved]
    if not all(job.compiled for job in jobs):
        sys.exit(f"A job ran eagerly: {next(job.reasons for job in jobs if not job.compiled)}")
    return {
        "builds in the first job": cold.builds,
        "builds in the ten edits": sum(job.builds for job in edits),
        "builds on the new install": moved.builds,
        "compiler runs on the new install": moved.compiler_runs,
        "cold wait, s": wait(cold),
        "wait in the ten edits together, s": sum(map(wait, edits)),
        "wait on the new install, s": wait(moved),
        "new install / cold": wait(moved) / wait(cold),
        "steady speed at 512x512, x eager": statistics.median(job.bypassed.seconds / job.seconds for job in steady),
        "largest relative error": max(job.difference for job in jobs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 21), metavar="1..20")
    repeats = parser.parse_args().repeats
    comfyui = comfyui_or_exit()
    with tempfile.TemporaryDirectory() as name:
        models = write_checkpoints(comfyui, Path(name) / "models")
        for model in ("flux", "wan"):
            figures = defaultdict(list)
            for _ in range(repeats):
                for figure, value in measure(comfyui, models, model, Path(tempfile.mkdtemp(dir=name))).items():
                    figures[figure].append(value)
            print(f"{model}: median (least to most) of {repeats}")
            for figure, values in figures.items():
                print(
                    f"  {figure:<36}{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
