"""What the engine needs of a store."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..bucket import Header, Key
from ..notes import Notes
from .config import Config
from .layout import Entry

Blobs = dict[str, bytes]


class UnreadableBucket(Exception):
    """A stored bucket cannot be used; the message says why."""


class DamagedBucket(UnreadableBucket):
    """Its bytes are not the ones that were written."""


class OtherFormat(UnreadableBucket):
    """A later release wrote it. It is never changed or evicted."""


@dataclass
class Listing:
    headers: list[Header] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # a sentence for each file that cannot be used
    other_keys: list[Key] = field(default_factory=list)  # after a lookup, to explain a miss. Some name no region
    outdated: dict[str, list[str]] = field(default_factory=dict)  # by region, what the engine has found to be changed


class Store(Protocol):
    """Methods that write raise OSError on failure; the engine reports that and goes on."""

    folder: Path  # where this machine keeps buckets
    config: Config

    def models(self) -> tuple[str, ...]:
        """The hashes of the models that it holds anything for."""

    def entries(self, model: str | None = None) -> Sequence[Entry]:
        """The bucket files of one model or of all. None is opened."""

    def list(self, model: str, ids: Collection[str] | None = None) -> Listing: ...

    def lookup(self, install: Key) -> Listing:
        """The buckets of one model, policy and environment. Its time hardly depends on how many others there are."""

    def read(self, header: Header) -> Blobs:
        """The bucket's blobs after their checksum has passed, or UnreadableBucket."""

    def write(self, header: Header, blobs: Blobs) -> None: ...

    def touch(self, header: Header) -> None:
        """Puts the bucket last in line for eviction. Never raises."""

    def status(self) -> dict[str, Any]:
        """For anyone to read: it holds no secret."""

    def remove_bucket(self, model: str, id: str) -> bool:
        """Whether it was there. Like `remove_model`, it raises ValueError for a name that is no digest."""

    def remove_model(self, model: str) -> bool: ...

    def read_notes(self, model: str) -> Notes: ...

    def write_notes(self, model: str, notes: Notes) -> None: ...

    def read_runs(self, model: str, name: str) -> int | None:
        """A count of finished runs, or None where it cannot be read."""

    def write_runs(self, model: str, name: str, count: int) -> None: ...
