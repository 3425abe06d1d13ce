"""What the benchmarks share. Importing it puts the tests' helpers on the path."""

import contextlib
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.comfy_server import Server
from support.hosts import find_comfyui


def comfyui_or_exit():
    return find_comfyui() or sys.exit("No ComfyUI was found. Set COMFYUI_PATH to an install.")


def kjnodes(comfyui):
    return [path for path in (comfyui / "custom_nodes").iterdir() if "kjnodes" in path.name.lower()]


def flags(options, dynamic_vram=True):
    """ComfyUI's, for `--device` and `--dtype`."""
    device, _, index = options.device.partition(":")
    precision = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}[options.dtype]
    place = ["--cpu"] if device == "cpu" else ["--cuda-device", index or "0"]
    return [*place, f"--{precision}-unet", f"--{precision}-vae", *["--disable-dynamic-vram"] * (not dynamic_vram)]


@contextlib.contextmanager
def new_server(options, peers=(), dynamic_vram=True, **environment):
    """With an empty store, an empty Inductor folder and no checkpoints."""
    with tempfile.TemporaryDirectory() as name:
        server = Server(comfyui_or_exit(), Path(name), Path(name), peers=peers)
        server.patience = 3600
        with server.running(flags(options, dynamic_vram), **environment):
            yield server
