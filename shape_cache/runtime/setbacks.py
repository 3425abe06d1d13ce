"""What has gone wrong in a run, so that the run does not try it again. The next one does."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from ..blocks.call import Call
from ..cache.region import Bucket, Region
from ..errors import Frozen, Miss, NotWarm, Obstructed, Queued


class Setbacks:
    def __init__(self) -> None:
        self.failed_buckets: dict[Bucket, str] = {}
        self.unverified_buckets: set[Bucket] = set()
        self.not_unpacked: set[Hashable] = set()  # the kinds of weight that are left to the host
        self._misses: dict[Hashable, tuple[type[Miss], str]] = {}  # by block and signature
        self._uncovered: dict[tuple[Region, Hashable], str] = {}

    def recall_frozen_miss(self, region: Region, call: Call) -> None:
        """Shapes that no bucket of a frozen model covers miss at once, in each block of the region."""
        if self._uncovered and (reason := self._uncovered.get((region, call.signature))):
            raise Frozen(reason)

    @contextlib.contextmanager
    def remembering(self, region: Region, call: Call) -> Iterator[None]:
        """A block that has missed with these shapes misses at once."""
        if known := self._misses.get((id(call.block), call.signature)):
            raise known[0](known[1])
        try:
            yield
        except Miss as miss:
            self.remember(region, call, miss)
            raise

    def remember(self, region: Region, call: Call, error: Exception) -> None:
        if isinstance(error, Miss) and not isinstance(error, Obstructed):
            kind = type(error) if isinstance(error, (NotWarm, Queued)) else Miss
            self._misses[id(call.block), call.signature] = kind, str(error)
        if isinstance(error, Frozen) and not region.covering(call):
            self._uncovered[region, call.signature] = str(error)

    def forget_misses(self, kind: type[Miss] = Miss) -> None:
        self._uncovered.clear()
        self._misses = {key: miss for key, miss in self._misses.copy().items() if not issubclass(miss[0], kind)}
