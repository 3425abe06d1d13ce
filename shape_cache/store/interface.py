"""What the engine needs of a store."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..bucket import Header
from ..notes import Notes

Blobs = dict[str, bytes]


class UnreadableBucket(Exception):
    """A stored bucket cannot be used; the message says why."""


class DamagedBucket(UnreadableBucket):
    """Its bytes are not the ones that were written."""


@dataclass
class Listing:
    headers: list[Header] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # a sentence for each file that cannot be used
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by id, whether usable or not


class Store(Protocol):
    """Methods that write raise OSError on failure; the engine reports that and goes on."""

    folder: Path  # where this machine keeps buckets

    def models(self) -> tuple[str, ...]:
        """The hashes of the models that it holds anything for."""

    def list(self, model: str) -> Listing: ...

    def read(self, header: Header) -> Blobs:
        """The bucket's blobs after their checksum has passed, or UnreadableBucket."""

    def write(self, header: Header, blobs: Blobs) -> None: ...

    def remove_bucket(self, model: str, id: str) -> bool:
        """Whether it was there. Like `remove_model`, it raises ValueError for a name that is no digest."""

    def remove_model(self, model: str) -> bool: ...

    def read_notes(self, model: str) -> Notes: ...

    def write_notes(self, model: str, notes: Notes) -> None: ...

    def read_runs(self, model: str, name: str) -> int | None:
        """A count of finished runs, or None where it cannot be read."""

    def write_runs(self, model: str, name: str, count: int) -> None: ...
