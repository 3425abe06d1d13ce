"""The one bounded cache."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """It keeps the entries that were set last, the oldest first. Threads may share it."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self._lock = limit, threading.RLock()

    def __setitem__(self, key: K, value: V) -> None:
        with self._lock:
            self.pop(key, None)
            super().__setitem__(key, value)
            if len(self) > self._limit:
                self.popitem(last=False)

    def snapshot(self) -> dict[K, V]:
        """To loop over while another thread may add to it."""
        with self._lock:
            return dict(self)
