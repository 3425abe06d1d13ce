"""What the store's commands share: opening the store, exit codes, tables and progress."""

from __future__ import annotations

import argparse
import io
import json
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import ShapeCacheError
from ..store import Store, store_folder
from ..store.config import read_config
from ..store.opening import COMFYUI_STORE

FOUND_FAULT, BAD_INPUT, FAILED, CANCELLED = 1, 2, 3, 130

T = TypeVar("T")


@dataclass
class Answer:
    data: dict[str, Any]  # for --json
    lines: list[str]
    status: int = 0


class Refusal(ShapeCacheError):
    def __init__(self, message: str, status: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status


def chosen_store(named: str | None) -> Path:
    """In a clone under `custom_nodes`, the default is that ComfyUI's."""
    packs = Path(__file__).absolute().parents[3]
    around = packs.parent / "user" / COMFYUI_STORE if packs.name == "custom_nodes" else None
    return Path(named or store_folder(around)).expanduser().absolute()


def execute(name: str, work: Callable[[Store, argparse.Namespace], Answer], arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe cannot take every file name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        answer = work(_open(arguments.store, may_be_new=name == "import"), arguments)
    except (ShapeCacheError, OSError, KeyboardInterrupt) as error:
        if isinstance(error, OSError):
            error = Refusal(f"{error.filename or 'The store'} cannot be used ({error.strerror}).", FAILED)
        elif isinstance(error, KeyboardInterrupt):
            error = Refusal("Cancelled. No file is left half written.", CANCELLED)
        print(f"shape-cache {name}: {_printable(str(error))}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        return getattr(error, "status", BAD_INPUT)
    print(json.dumps(answer.data, indent=2) if arguments.json else "\n".join(map(_printable, answer.lines)))
    return answer.status


def progress(items: Collection[T], doing: str) -> Iterable[T]:
    """On the standard error, once the work has taken a second. A log gets it every five."""
    from tqdm import tqdm

    shown: Iterable[T] = tqdm(items, doing, unit=" files", delay=1, mininterval=0.1 if sys.stderr.isatty() else 5)
    return shown


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [heads, *([_printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def date_words(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(max(seconds, 0)))


def _open(named: str | None, *, may_be_new: bool) -> Store:
    if named is not None and not named.strip():
        raise Refusal("--store is empty.")
    folder = chosen_store(named)
    if not folder.is_dir() and (folder.exists() or (named and not may_be_new)):
        raise Refusal(f"{folder} is not a folder.")
    config = read_config(folder)
    if config.problems:
        raise Refusal(" ".join(config.problems))
    return Store(folder, config)


def _printable(text: str) -> str:
    """A file name must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
