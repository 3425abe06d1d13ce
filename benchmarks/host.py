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


@contextlib.contextmanager
def new_server():
    """With an empty store, an empty Inductor folder and no checkpoints."""
    with tempfile.TemporaryDirectory() as name, Server(comfyui_or_exit(), Path(name), Path(name)).running() as server:
        yield server
