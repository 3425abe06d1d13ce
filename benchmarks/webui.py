"""Measures a step's host time in the WebUIs that `WEBUI_PATH` lists, against eager steps in the same generation."""

import argparse
import functools
import shutil
import sys
import tempfile
from pathlib import Path

from figures import against_eager, print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.hosts import find_webuis
from support.webui.servers import ON, Neo, SDNext

STEPS = 12
WAITING = {"override_settings": {"shape_cache_background": False}}
CASES = {
    Neo: {
        "SDXL": ("sdxl.safetensors", {"cfg_scale": 5}),
        "SDXL, merged LoRA": ("sdxl.safetensors", {"cfg_scale": 5, "prompt": "a cat<lora:sdxl:1>"}),
        "Flux": ("flux.safetensors", {"cfg_scale": 1}),
        "Flux, merged LoRA": ("flux.safetensors", {"cfg_scale": 1, "prompt": "a cat<lora:flux:1>"}),
        "Flux, Q8_0": ("flux.gguf", {"cfg_scale": 1}),
    },
    SDNext: {"SD1.5": (None, {}), "SD1.5, LoRA": (None, {"prompt": "a cat<lora:style:1>"})},
}


def steps(server, request):
    """A compiled generation's, and the eager one before each. The first two set things up."""
    server.request("/timing/start")
    job = server.generate(ON, steps=STEPS, **WAITING, **request)
    assert job.compiled, job.reasons
    return [seconds[2:] for seconds in server.request("/timing/stop")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, installs, rows = parser.parse_args().rounds, find_webuis(), {}
    for kind in [kind for kind in CASES if kind.kind in installs] or sys.exit(
        "Set WEBUI_PATH to a Forge Neo or SD.Next."
    ):
        with tempfile.TemporaryDirectory() as folder:
            server = kind(*installs[kind.kind], Path(folder), "deep")
            server.patience = 600
            shutil.copy(Path(__file__).with_name("webui_probe.py"), server.probe)
            with server.running(SHAPE_CACHE_MEASURE="false", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1"):
                for name, (file, request) in CASES[kind].items():
                    if file:
                        server.load(file)
                        server.generate(patch="skipping the model")  # which loads it
                    measure = functools.partial(steps, server, request)
                    measure()
                    eager, cells = against_eager({"Shape Cache": measure}, rounds)
                    rows[f"{kind.kind}, {name}"] = {"Eager, ms": f"{eager * 1000:.0f}", **cells}
    print_table("Against eager", rows)


if __name__ == "__main__":
    main()
