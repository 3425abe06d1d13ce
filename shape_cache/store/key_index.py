"""Which key each of a model's buckets has, so that a lookup opens only those of its own environment.

An id is a digest of its key, so an entry never goes out of date. The file only saves time: it may be lost, damaged or
incomplete, and the folder alone says what exists.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from ..buckets.header import Header, Key
from ..util.files import parsed_json, read_json, write_atomically

_WORTH_A_FILE = 32  # buckets
_LARGEST_FILE = 16 * 10**6

Groups = list[tuple[Key, set[str]]]


class KeyIndex:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._groups: Groups = []

    def groups(self, ids: Collection[str], read: Callable[[set[str]], list[Header]]) -> Groups:
        """These ids by key, less those whose header cannot be read."""
        with self._lock:
            present = set(ids)
            if self._unknown(present):
                self._add(self._load())
            headers = read(self._unknown(present))
            self._add([(header.key, {header.id}) for header in headers])
            self._groups = [(key, kept) for key, members in self._groups if (kept := members & present)]
            if headers and len(present) >= _WORTH_A_FILE:
                self._save()
            return self._groups

    def _unknown(self, ids: set[str]) -> set[str]:
        return ids.difference(*(members for _, members in self._groups))

    def _add(self, more: Groups) -> None:
        if more:
            merged: dict[tuple[tuple[str, str], ...], tuple[Key, set[str]]] = {}
            for key, members in (*self._groups, *more):
                merged.setdefault(tuple(key.items()), (key, set()))[1].update(members)
            self._groups = list(merged.values())

    def _load(self) -> Groups:
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
            data = read_json(self._path, _LARGEST_FILE)
            if data["sha256"] == _checksum(data["groups"]):
                return [(key, set(members)) for key, members in parsed_json(data["groups"])]
        return []

    def _save(self) -> None:
        text = json.dumps([(key, sorted(members)) for key, members in self._groups])
        with contextlib.suppress(OSError):
            write_atomically(
                self._path, json.dumps({"sha256": _checksum(text), "groups": text}).encode(), durable=False
            )


def _checksum(text: str) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()
