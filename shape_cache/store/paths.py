"""The names in a store's folder, and what can be learnt there without opening a file."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..util.digest import is_digest

SUFFIX = ".safetensors"
NOTES = "model.json"
INDEX = "index.json"
MODEL_PIN = "model.pin"
LARGEST_NOTES, LARGEST_COUNT = 10**6, 10**3  # bytes
# What an export holds of a model. The rest can be made again.
PORTABLE_FILE = re.compile(r"[0-9a-f]{16}\.(safetensors|pin)|runs-[0-9a-f]{16}\.json|model\.(json|pin)")
TEMPORARY_FILE = re.compile(r"[0-9a-f]{12}\.tmp")


class StoredFile(NamedTuple):
    model: str
    id: str
    bytes: int
    used_at: float  # the file's time of change, which a job that uses it sets
    pinned: bool


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def own_names(folder: Path) -> list[str]:
    return [
        name
        for name in names_in(folder)
        if PORTABLE_FILE.fullmatch(name) or TEMPORARY_FILE.fullmatch(name) or name == INDEX
    ]


def ids_among(names: list[str]) -> list[str]:
    """With the files that someone has renamed, which are to be reported."""
    return [name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX)]


def count_in(data: Any) -> int | None:
    """Of runs, from the content of its file."""
    count = data.get("runs") if isinstance(data, dict) else None
    return count if type(count) is int and count >= 0 else None


def runs_name(name: str) -> str:
    return f"runs-{name}.json"


def pin_name(id: str | None) -> str:
    return f"{checked(id)}.pin" if id else MODEL_PIN


def entries_in(folder: Path) -> list[StoredFile]:
    names, entries, model = names_in(folder), [], folder.name
    pins = {name for name in names if name.endswith(".pin")}
    for id in filter(is_digest, ids_among(names)):
        with contextlib.suppress(OSError):  # removed since the folder was listed
            status = os.stat(f"{folder}{os.sep}{id}{SUFFIX}")
            entries.append(
                StoredFile(model, id, status.st_size, status.st_mtime, bool({MODEL_PIN, f"{id}.pin"} & pins))
            )
    return entries


def checked(name: str) -> str:
    if not is_digest(name):
        raise ValueError(f"{name!r} is not 16 lowercase hexadecimal digits")
    return name
