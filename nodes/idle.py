"""Tells the builder what ComfyUI can spare, and lends it the thread that runs prompts while there is none."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from comfy import model_management

from ..shape_cache.background.builder import Schedule

log = logging.getLogger("shape_cache")


class ComfySchedule(Schedule):
    def __init__(self) -> None:
        self._queue: Any = None
        self._woken = threading.Event()

    def follow(self, queue: Any, use_idle_time: Callable[[], bool]) -> None:
        """Tracing patches torch for the whole process, so it is safe only on the one thread that runs models."""
        self._queue, self.has_idle_time, get = queue, True, queue.get

        @functools.wraps(get)
        def build_first(*args: Any, **kwargs: Any) -> Any:
            try:
                while not queue.get_tasks_remaining() and use_idle_time():
                    pass
            except BaseException:  # an error here would stop ComfyUI's only worker thread
                log.exception("Shape Cache could not use the idle time")
            with queue.not_empty:  # its lock can be taken twice, and `wake` cannot slip in before the wait
                if self._woken.is_set() and not queue.get_tasks_remaining():
                    self._woken.clear()
                    return None  # as after a time-out; ComfyUI asks again
                return get(*args, **kwargs)

        queue.get = build_first

    def wake(self) -> None:
        with self._queue.not_empty:
            self._woken.set()
            self._queue.not_empty.notify()

    def has_room(self, device: torch.device, needed: int) -> bool:
        # Importing ComfyUI makes a context on its GPU, whichever device the build is for.
        is_idle = self._queue is not None and not self._queue.get_tasks_remaining()
        devices = device, model_management.get_torch_device()
        return is_idle or all(Schedule.has_room(self, item, needed) for item in devices)
