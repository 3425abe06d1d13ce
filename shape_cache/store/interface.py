"""What the engine needs of a store."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..bucket import Header

Blobs = dict[str, bytes]


class UnreadableBucket(Exception):
    """A stored bucket cannot be used; the message says why."""


class DamagedBucket(UnreadableBucket):
    """Its bytes are not the ones that were written."""


@dataclass
class Listing:
    headers: list[Header] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # a sentence for each file that cannot be used


class Store(Protocol):
    """Methods that write raise OSError on failure; the engine reports that and goes on."""

    folder: Path  # where this machine keeps buckets

    def list(self, model: str) -> Listing: ...

    def read(self, header: Header) -> Blobs:
        """The bucket's blobs after their checksum has passed, or UnreadableBucket."""

    def write(self, header: Header, blobs: Blobs) -> None: ...

    def remove(self, header: Header) -> None: ...

    def read_runs(self, model: str, name: str) -> int | None:
        """A count of finished runs, or None where it cannot be read."""

    def write_runs(self, model: str, name: str, count: int) -> None: ...
