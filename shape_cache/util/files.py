"""Writing a file so that a reader sees all of it or none of it, and reading one that a user wrote."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

# Windows refuses a replace while another process, such as a virus scanner, has either file open.
_REPLACE_PAUSES = (0.01, 0.05, 0.2)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    with writing_atomically(path, durable=durable) as file:
        file.write(data)


@contextlib.contextmanager
def writing_atomically(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def ensure_content(path: Path, data: bytes) -> None:
    """For a file in a cache that is not ours to trust."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == data:
            return
    write_atomically(path, data, durable=False)


def read_json(path: Path, limit: int) -> Any:
    """Raises OSError, or ValueError for a file that is damaged or longer than `limit` bytes."""
    with open(path, "rb") as file:
        return parsed_json(file.read(limit))


def parsed_json(data: bytes | str) -> Any:
    """Raises ValueError."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 as PowerShell saves it. Raises OSError, for a file in one of Windows' code pages too."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise OSError(errno.EILSEQ, "it is not UTF-8 text; save it as UTF-8") from None


def _replace(source: Path, target: Path) -> None:
    for pause in _REPLACE_PAUSES:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(source, target)
