"""The local store with a remote behind it: a lookup reads through, and a write is uploaded in the background."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from ..buckets.header import Header, Key, install_of
from ..util.digest import digest
from . import bucket_file
from .bucket_file import Blobs, UnreadableBucket
from .config import Config
from .local import Listing, Store
from .remote import Remote, in_thread
from .uploads import Uploads

REFRESH_SECONDS = 30.0  # for so long the remote's answer about one environment holds


@dataclass
class _Fetch:
    began: float
    outcome: futures.Future[Listing]  # its problems and other keys; the buckets go into the store


class SharedStore(Store):
    def __init__(self, folder: str | os.PathLike[str], config: Config) -> None:
        super().__init__(folder, config)
        assert config.remote
        self.remote = Remote(config.remote)
        self._uploads = Uploads(self.remote)
        self._lock = threading.Lock()
        self._fetches: dict[str, _Fetch] = {}  # by the environment's digest
        self._held: dict[str, tuple[Header, Blobs]] = {}  # downloads that the disk did not take
        self._refused: dict[tuple[str, str], str] = {}  # by id and version, so that it is downloaded once
        self._is_late = False  # then no lookup waits, until a fetch in the background has gone well
        self._problem: str | None = None

    def lookup(self, install: Key) -> Listing:
        """Waits for the remote for its time-out at most. A fetch that takes longer goes on, for later lookups."""
        fetch = self._current_fetch(install)
        left = 0 if self._is_late else fetch.began + self.remote.config.timeout - time.monotonic()
        try:
            fetched = fetch.outcome.result(max(left, 0))
        except futures.TimeoutError as error:
            self._is_late, self._problem = not fetch.outcome.done(), self.remote.failure(error)
            fetched = Listing(problems=[self._problem])
        listing = super().lookup(install)
        listing.headers += [header for header, _ in self._held.copy().values() if install_of(header.key) == install]
        listing.problems += fetched.problems
        listing.other_keys += fetched.other_keys
        return listing

    def read(self, header: Header) -> Blobs:
        if held := self._held.get(header.id):
            return held[1]
        try:
            return super().read(header)
        except UnreadableBucket:
            self._expire(header)  # the remote may have a good copy
            raise

    def write(self, header: Header, blobs: Blobs) -> None:
        if not self.remote.config.read_only:  # first, since the disk may refuse it
            self._uploads.add(
                header.id, functools.partial(self.remote.upload, header, bucket_file.encode(header, blobs))
            )
        super().write(header, blobs)

    def status(self) -> dict[str, Any]:
        config = self.remote.config
        remote = {"url": config.shown_url, "read_only": config.read_only, "uploads": len(self._uploads)}
        return super().status() | {
            "remote": remote,
            "problems": [*filter(None, (self._problem, self._uploads.problem))],
        }

    def wait(self, timeout: float | None = None) -> bool:
        return self._uploads.wait(timeout)

    def _current_fetch(self, install: Key) -> _Fetch:
        with self._lock:
            fetch, now = self._fetches.get(digest(install)), time.monotonic()
            if fetch is None or (fetch.outcome.done() and now - fetch.began > REFRESH_SECONDS):
                fetch = self._fetches[digest(install)] = _Fetch(now, in_thread(lambda: self._fetch(install)))
            return fetch

    def _expire(self, header: Header) -> None:
        with self._lock:
            name = digest(install_of(header.key))
            if name in self._fetches and self._fetches[name].outcome.done():
                del self._fetches[name]

    def _fetch(self, install: Key) -> Listing:
        began = time.monotonic()
        try:
            listing = self._download(install)
        except Exception as error:
            self._is_late = time.monotonic() - began > self.remote.config.timeout
            self._problem = self.remote.failure(error)
            return Listing(problems=[self._problem])
        self._is_late, self._problem = False, next(iter(listing.problems), None)
        return listing

    def _download(self, install: Key) -> Listing:
        versions = self.remote.versions(install)
        if not versions:
            return Listing(other_keys=self.remote.environments(install["model"]))
        here = {header.id for header in super().lookup(install).headers} | self._held.keys()
        wanted = {id: version for id, version in versions.items() if id not in here}
        new = []
        for id, content in self.remote.download(
            install, [id for id in wanted if (id, wanted[id]) not in self._refused]
        ):
            if isinstance(content, UnreadableBucket):
                self._refused[id, wanted[id]] = f"The remote's build {id} was refused: it {content}."
                continue
            new.append(content.header)
            self._held[id] = content.header, content.blobs
            with contextlib.suppress(OSError):
                self.put(content.header, content.data)
                del self._held[id]
        if new:
            self.tidy(new)
        return Listing(problems=[self._refused[item] for item in wanted.items() if item in self._refused])
