"""All of the pack's dealings with its process: the environment variables that it reads, and the processes it starts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

Variable = Literal[
    "SHAPE_CACHE_DIR",
    "SHAPE_CACHE_CONFIG",
    "SHAPE_CACHE_MAX_SIZE",
    "SHAPE_CACHE_MEASURE",
    "SHAPE_CACHE_REMOTE",
    "SHAPE_CACHE_REMOTE_READ_ONLY",
    "SHAPE_CACHE_REMOTE_TIMEOUT",
    "SHAPE_CACHE_REMOTE_OPTIONS",
    "SHAPE_CACHE_SIGNING_KEY",
    "CXX",
    "CC",
]


def variable(name: Variable) -> str | None:
    """None where it is unset or empty."""
    return os.environ.get(name) or None


@contextlib.contextmanager
def cache_folder(name: Literal["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], folder: Path) -> Iterator[None]:
    """Inductor and Triton can be given a folder in no other way."""
    before, os.environ[name] = os.environ.get(name), str(folder)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def announce_data_pointer(address: int) -> None:
    """A C++ kernel reads this variable when it is loaded. Inductor sets it to the same value for its own."""
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)


def start_worker(entry: Path, errors: IO[bytes]) -> subprocess.Popen[bytes]:
    """A fresh Python: a fork would break CUDA, and `multiprocessing` would run the host's main again."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.BELOW_NORMAL_PRIORITY_CLASS | subprocess.CREATE_NO_WINDOW
    # One compiler at a time and no pool of processes, each of which would hold a copy of torch.
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, *["-s"] * sys.flags.no_user_site, str(entry)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment, creationflags=flags)


def kill_worker(worker: subprocess.Popen[bytes]) -> None:
    """With its compilers, which outlive it if something else has killed it."""
    with contextlib.suppress(OSError):  # it has no group until it has started up
        if sys.platform != "win32":
            os.killpg(worker.pid, signal.SIGKILL)
        elif worker.poll() is None:
            command = ["taskkill", "/F", "/T", "/PID", str(worker.pid)]
            subprocess.run(command, capture_output=True, check=False, creationflags=subprocess.CREATE_NO_WINDOW)
    worker.kill()
    worker.wait()


def run_module(module: str, *arguments: str, inductor_folder: str) -> int:
    """Runs one of the package's own modules in this Python, and gives its exit status. Only the demo does."""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": inductor_folder}
    return subprocess.run([sys.executable, "-m", module, *arguments], env=environment, check=False).returncode
