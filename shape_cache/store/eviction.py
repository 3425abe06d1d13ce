"""Chooses what has to leave a store: the buckets that were used longest ago, and what dead writers left."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..util.digest import is_digest
from .paths import TEMPORARY_FILE, StoredFile, names_in

_LONGEST_WRITE_SECONDS = 600


def evict(entries: Iterable[StoredFile], limit: float, remove: Callable[[StoredFile], bool]) -> list[StoredFile]:
    """Offers unpinned buckets to `remove` until the rest fit. It answers whether the bucket has gone."""
    in_line = sorted(entries, key=lambda entry: (entry.used_at, entry.id))
    excess, gone = sum(entry.bytes for entry in in_line) - limit, []
    for entry in in_line:
        if excess <= 0:
            break
        if not entry.pinned and remove(entry):
            excess -= entry.bytes
            gone.append(entry)
    return gone


def leftovers(store: Path) -> Iterator[Path]:
    """Temporary files too old for their writer to be alive."""
    for model in filter(is_digest, names_in(store)):
        for name in filter(TEMPORARY_FILE.fullmatch, names_in(store / model)):
            with contextlib.suppress(OSError):
                if time.time() - (store / model / name).stat().st_mtime > _LONGEST_WRITE_SECONDS:
                    yield store / model / name
