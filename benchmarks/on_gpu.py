"""Runs the GPU tests and then the full-size benchmarks, offline, with this Python. No part takes over eight minutes.

Each part has eager beside it, so the parts can be run one at a time.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 470
PEERS = {"": "Shape Cache", "-kjnodes": "KJNodes static", "-stock": "Stock"}


def parts(rehearsing):
    """By name, the arguments for Python."""
    place = [] if rehearsing else ["--device", "cuda", "--dtype", "bfloat16", "--full-size"]
    # With no GPU those tests skip, and the ones that stand in for them run.
    patterns = ("test_gpu.py", "test_triton*.py", "test_indexing.py") if rehearsing else ("test_gpu.py",)
    found = {}
    for host, folder in {"engine": "engine", "comfyui": "nodes"}.items():
        # By file, since other tests import what a GPU machine need not have.
        files = (path for pattern in patterns for path in (ROOT / "tests" / folder).rglob(pattern))
        found[f"tests-{host}"] = ["-m", "pytest", *map(str, files)]
    found["tests-gguf"] = ["-m", "pytest", *map(str, ROOT.glob("tests/engine/**/test_gguf.py"))]  # with this torch
    for model in ("Flux", "Wan", "SDXL", "GGUF"):
        for suffix, contender in PEERS.items():
            chosen = ["--only", model, "--contenders", contender]
            found[model.lower() + suffix] = ["benchmarks/steps.py", "speed", *chosen, *place]
    found["diffusers"] = ["benchmarks/pipeline.py", "speed", "--rounds", "3", *place]
    found["diffusers-gguf"] = ["benchmarks/pipeline.py", "gguf", "--types", "Q4_K", "--rounds", "3", *place]
    found["rounding"] = ["benchmarks/rounding.py", *place]
    return found


def run(arguments):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdin=subprocess.DEVNULL)
    try:
        return f"failed with status {status}" if (status := process.wait(LIMIT_SECONDS)) else "done"
    except psutil.TimeoutExpired:
        for member in (*process.children(recursive=True), process):
            member.kill()
        return "stopped at the limit"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts(False))}; all by default")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with small models")
    options = parser.parse_args()
    known, outcomes = parts(options.rehearse), {}
    if unknown := set(options.parts) - known.keys():
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(known)}")
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not options.rehearse and subprocess.run(has_gpu, check=False).returncode:
        sys.exit("This Python's torch has no CUDA device. Use --rehearse to try the parts on a CPU.")
    for name in options.parts or known:
        print(f"\n== {name}", flush=True)
        began, outcome = time.monotonic(), run(known[name])
        outcomes[name] = outcome, time.monotonic() - began
    print("", *(f"{name}: {outcome}, {seconds:.0f} s" for name, (outcome, seconds) in outcomes.items()), sep="\n")
    sys.exit(any(outcome != "done" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    main()
