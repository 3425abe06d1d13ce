"""All of the pack's dealings with its process: the environment variables that it reads, and the process it starts."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Literal

Variable = Literal["SHAPE_CACHE_DIR", "CXX", "CC"]


def variable(name: Variable) -> str | None:
    """None where it is unset or empty."""
    return os.environ.get(name) or None


def run_module(module: str, *arguments: str, inductor_folder: str) -> int:
    """Runs one of the package's own modules in this Python, and gives its exit status. Only the demo does."""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": inductor_folder}
    return subprocess.run([sys.executable, "-m", module, *arguments], env=environment, check=False).returncode
