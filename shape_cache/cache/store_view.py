"""The store as one run sees it: asked once, and without the buckets that arrive in the background meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..buckets.header import Header, install_of
from ..store import Listing
from ..util.digest import digest
from .model import ModelCache, refused_by_store
from .region import Bucket, Region, blobs_of


class StoreView:
    def __init__(self, model: ModelCache, note: Callable[[str], None]) -> None:
        self._model, self._note = model, note
        self.began = model.ledger.now()
        self._lock = threading.RLock()
        self._listings: dict[str, Listing] = {}  # by the digest of the environment
        self._removed: list[str] | None = None
        self._asked: set[Region] = set()  # for a build that was left to a job

    @property
    def awaits_builds(self) -> bool:
        """Whether earlier runs have asked for buckets that this one does not get."""
        return self._model.ledger.is_waiting or bool(self._model.ledger.unseen(self.began))

    def listing(self, region: Region) -> Listing:
        """The model's buckets for the region's environment."""
        install = install_of(region.key)
        with self._lock:
            listing = self._listings.get(name := digest(install))
            if listing is None:
                listing = self._listings[name] = self._model.listing(install)
                unseen = {delivery.header.id for delivery in self._model.ledger.unseen(self.began)}
                listing.headers = [header for header in listing.headers if header.id not in unseen]
                for problem in listing.problems:
                    self._note(problem)
            unusable = self._model.unusable
            for header in listing.headers:
                if reason := unusable.get(header.id):
                    self.skip(header, reason)
            return listing

    def has_removed(self, region: Region) -> bool:
        """Whether someone has removed the region's last bucket."""
        with self._lock:
            if self._removed is None:
                self._removed = self._model.store.read_notes(self._model.plan.model_hash).removed
            return digest(region.key) in self._removed

    def skip(self, header: Header, reason: str) -> None:
        with self._lock:
            for listing in self._listings.values():
                listing.headers = [other for other in listing.headers if other.id != header.id]
            self._note(reason)

    def catch_up(self) -> None:
        """From now on it has the buckets that have arrived."""
        with self._lock:
            self.began = self._model.ledger.now()
            self._listings.clear()

    def take_left_build(self, region: Region) -> None:
        if region not in self._asked:
            self._asked.add(region)
            self._model.take_left_build(region)

    def save(self, bucket: Bucket) -> None:
        """One that was built in a job."""
        bucket.unsaved = False
        try:
            assert bucket.program
            if problem := self._model.keep(bucket.header, blobs_of(bucket.program, next(iter(bucket.bindings), None))):
                self._note(problem)
        except Exception as error:
            self._note(refused_by_store(bucket.header, error))
