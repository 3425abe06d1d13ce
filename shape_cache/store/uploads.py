"""Changes to the remote, made in order by a background thread. No job waits for one."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections.abc import Callable

from .remote import Remote, in_thread

log = logging.getLogger("shape_cache")

UPLOAD_SECONDS = 120.0  # for one bucket
_PAUSES = (1.0, 10.0, 60.0, 300.0)  # between tries


class Uploads:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._changed = threading.Condition()
        self._waiting: dict[str, Callable[[], None]] = {}  # by bucket id; the latest wish counts
        self._given_up = False
        self.problem: str | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, id: str, change: Callable[[], None]) -> None:
        with self._changed:
            if not self._waiting:
                threading.Thread(target=self._work, name="Shape Cache uploads", daemon=True).start()
                atexit.register(self._wait_at_exit)
            self._waiting[id], self._given_up = change, False

    def wait(self, timeout: float | None) -> bool:
        """Whether all have been made."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting, timeout) and not self._given_up

    def _wait_at_exit(self) -> None:
        self.wait(0 if self.problem else self._remote.config.timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                id, change = next(iter(self._waiting.items()))
            made = self._make(change)
            with self._changed:
                if not made:
                    log.warning("Shape Cache gave up %d uploads. `shape-cache push` sends them.", len(self._waiting))
                    self._waiting, self._given_up = {}, True
                elif self._waiting[id] is change:
                    del self._waiting[id]
                if not self._waiting:
                    atexit.unregister(self._wait_at_exit)
                    self._changed.notify_all()
                    return

    def _make(self, change: Callable[[], None]) -> bool:
        for pause in (0.0, *_PAUSES):
            time.sleep(pause)
            try:
                in_thread(change).result(UPLOAD_SECONDS)
            except Exception as error:
                problem = f"A build was not uploaded. {self._remote.failure(error)}"
                if problem != self.problem:
                    log.warning("Shape Cache: %s", problem)
                self.problem = problem
            else:
                self.problem = None
                return True
        return False
