"""Fingerprints of the packages that define a graph's custom ops.

A build may take in an op's body, and always takes in the shapes and strides that it promises. No guard covers either.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import secrets
import time
from pathlib import Path

from ..buckets.header import Header, key_changes
from ..util.digest import digest
from .identity import find_module

_STARTED = time.time()
_LIBRARIES = (".so", ".pyd", ".dll", ".dylib")


def package_changes(header: Header) -> list[str]:
    now = {name: fingerprint(name) for name in header.packages}
    return [f"the package {change.lstrip('/')}" for change in key_changes(header.packages, now)]


@functools.cache
def fingerprint(name: str) -> str:
    """Of the text of its Python files and its libraries, wherever it is installed. A large library counts by size."""
    root = _location(name)
    if root is None:
        return "not installed"
    parts, is_loaded_code = [], True
    for path in sorted(_files(root)):
        status = path.stat()
        text = path.read_bytes().replace(b"\r\n", b"\n") if path.suffix == ".py" else None
        content = status.st_size if text is None and status.st_size > 2**24 else _hashed(text or path.read_bytes())
        parts.append(("" if path == root else path.relative_to(root).as_posix(), content))
        is_loaded_code &= not _STARTED < status.st_mtime <= time.time()
    # After an update under a running process, the files no longer say what it has loaded.
    return digest(sorted(parts) if is_loaded_code else secrets.token_hex())[:8]


def _location(name: str) -> Path | None:
    try:
        file = find_module(name).__file__
    except (AttributeError, LookupError):
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        file = spec.origin if spec else None
    if not file or not Path(file).is_file():
        return None
    return Path(file).parent if Path(file).stem == "__init__" else Path(file)


def _files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    found = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name.isidentifier() and name != "__pycache__"]
        found += [Path(folder, name) for name in names if name.endswith((".py", *_LIBRARIES))]
    return [path for path in found if path.is_file()]


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
