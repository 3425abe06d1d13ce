"""Keeps a damaged Inductor folder out of builds.

Inductor takes any file that it finds under the right name, so a library cut short would crash the process, and one with
a flipped byte would be stored in a bucket with a good checksum.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..util import process
from ..util.files import write_atomically

_LOCK = "in-use"
_KEPT_SECONDS = 24 * 3600  # for what has no lock
_held: list[filelock.BaseFileLock] = []


@contextlib.contextmanager
def own_inductor_folder() -> Iterator[None]:
    folder = own_folder()
    with (
        process.cache_folder("TORCHINDUCTOR_CACHE_DIR", folder),
        process.cache_folder("TRITON_CACHE_DIR", folder / "triton"),
    ):
        yield


@functools.cache
def own_folder() -> Path:
    """One that no other process has written to. It is locked for as long as this one lives, and pruned after that."""
    try:
        (parent := shared_folder()).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="build-", dir=parent))
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="shape-cache-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder
    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    with contextlib.suppress(OSError, NotImplementedError):  # a file system without locks
        lock.acquire()
        _held.append(lock)
    prune(parent)
    return folder


def try_instruction_sets() -> None:
    """Inductor takes seconds to try the compiler on them, so its results are shared. No build loads those files."""
    from torch._inductor.cpu_vec_isa import valid_vec_isa_list
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    with process.cache_folder("TORCHINDUCTOR_CACHE_DIR", Path(default_cache_dir())):
        valid_vec_isa_list()


def prune(parent: Path) -> None:
    """Removes what ended processes have left. A folder's first minute is spared, in which its lock is taken."""
    for old in (*parent.glob("build-*"), *parent.glob("k*")):
        with contextlib.suppress(OSError, NotImplementedError):  # a lock that is held raises the first
            age, lock = time.time() - old.stat().st_mtime, old / _LOCK
            if age > (60 if lock.exists() else _KEPT_SECONDS):
                with filelock.FileLock(lock, timeout=0) if lock.exists() else contextlib.nullcontext():
                    pass
                shutil.rmtree(old) if old.is_dir() else old.unlink()


def shared_folder() -> Path:
    """Inside Inductor's, where users already allow libraries to be loaded. Raises OSError."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir()) / "shape_cache"


@contextlib.contextmanager
def checked_headers() -> Iterator[None]:
    """Precompiled C++ headers take too long to make in each process, so they stay shared, with checksums."""
    from torch._inductor.exc import CppCompileError

    _drop_changed_headers()
    try:
        yield
    except Exception as error:
        if isinstance(getattr(error, "inner_exception", error), CppCompileError):
            for header in _unchecked_headers():  # they may be the cause
                with contextlib.suppress(OSError):
                    header.unlink()
        raise
    for header in _unchecked_headers():
        with contextlib.suppress(OSError):
            write_atomically(_record(header), _checksum(header), durable=False)


@functools.cache
def _drop_changed_headers() -> None:
    for header in _headers():
        with contextlib.suppress(OSError):
            if _record(header).read_bytes() != _checksum(header):
                header.unlink()
                _record(header).unlink()


def _headers() -> list[Path]:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = Path(default_cache_dir()) / "precompiled_headers"
    return [*folder.glob("*.h"), *folder.glob("*.[gp]ch")]


def _unchecked_headers() -> list[Path]:
    return [header for header in _headers() if not _record(header).exists()]


def _record(header: Path) -> Path:
    return header.with_name(f"{header.name}.crc")


def _checksum(path: Path) -> bytes:
    value = 0
    with open(path, "rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return str(value).encode()
