"""Between two jobs: makes room on a full card for the worker, and builds what no worker can while there is no job."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from comfy import cli_args, memory_management, model_management

from ...shape_cache.builds import aside
from ...shape_cache.builds.schedule import Schedule

log = logging.getLogger("shape_cache")

_YIELDING_SECONDS = 1.0  # for so long a job waits while a build in the server is given up
_CROWDED_JOBS = 3  # that may leave the worker no room in spite of the reserve, before the queue waits for it
_PAGER_HEADROOM = 256 * 2**20  # comfy-aimdo's own, which it does not tell


class ComfySchedule(Schedule):
    keeps_process_alive = False

    def __init__(self) -> None:
        self._queue: Any = None
        self._woken = threading.Event()
        self._wanted: dict[torch.device, int] = {}
        self._reserved = 0  # what ComfyUI has been told to keep free
        self._is_between_jobs = False
        self._was_refused = False  # in the last job
        self._crowded_jobs = 0

    def follow(self, queue: Any, idle_work: Callable[[], Callable[[], None] | None]) -> None:
        """Only the thread that runs prompts may move models, and only it knows that no job is running."""
        self._queue, self.has_idle_time, get = queue, True, queue.get

        @functools.wraps(get)
        def build_first(*args: Any, **kwargs: Any) -> Any:
            self._is_between_jobs = True
            try:
                self._attend_to_worker()
                self._use_idle_time(idle_work)
            except BaseException:  # an error here would stop ComfyUI's only worker thread
                log.exception("Shape Cache could not use the time between two jobs")
            with queue.not_empty:  # its lock can be taken twice, and `wake` cannot slip in before the wait
                if self._woken.is_set() and not queue.get_tasks_remaining():
                    self._woken.clear()
                    return None  # as after a time-out; ComfyUI asks again
                item = get(*args, **kwargs)
            if item is not None:
                self._is_between_jobs = self._was_refused = False
                aside.give_up_all(_YIELDING_SECONDS)
            return item

        queue.get = build_first

    def wake(self) -> None:
        with self._queue.not_empty:
            self._woken.set()
            self._queue.not_empty.notify()

    def has_room(self, device: torch.device, needed: int) -> bool:
        if self._is_between_jobs and self._reserved:  # there will be no more than now
            return True
        has_room = all(Schedule.has_room(self, item, needed) for item in _devices(device))
        self._was_refused |= not has_room
        return has_room

    def free(self, device: torch.device, needed: int) -> None:
        if not Schedule.has_room(self, device, needed):
            model_management.free_memory(needed, device)

    def reserve(self, device: torch.device, needed: int) -> None:
        wanted = dict.fromkeys(_devices(device), max([needed, *self._wanted.values()])) if needed else {}
        if wanted != self._wanted:
            self._wanted = wanted
            if self._queue is not None:
                self.wake()

    def _attend_to_worker(self) -> None:
        self._make_room()
        self._crowded_jobs = self._crowded_jobs + self._was_refused if self._wanted else 0
        self._was_refused = False
        if self._crowded_jobs > _CROWDED_JOBS and self._queue.get_tasks_remaining():
            log.info("Shape Cache holds the queue for its builds, since the jobs leave them no room on the GPU.")
            while self._wanted:
                self._woken.wait(1)
                self._woken.clear()
                self._make_room()

    def _make_room(self) -> None:
        """From its next load on, ComfyUI offloads more weights in order to keep the room."""
        wanted = self._wanted
        for device, needed in wanted.items():
            self.free(device, needed)
        reserve = max(wanted.values(), default=0)
        if reserve != self._reserved:
            model_management.EXTRA_RESERVED_VRAM += reserve - self._reserved
            self._reserved = reserve
            _tell_pager(reserve)

    def _use_idle_time(self, idle_work: Callable[[], Callable[[], None] | None]) -> None:
        has_job = self._queue.get_tasks_remaining
        while not has_job() and (work := idle_work()):
            if aside.is_busy():  # with a build that a job has left behind
                self._woken.wait(aside.GLANCE_SECONDS)
                self._woken.clear()
            elif aside.wait_for(future := aside.start(work), has_job):
                future.result()
            self._make_room()


def _devices(device: torch.device) -> tuple[torch.device, torch.device]:
    """Importing ComfyUI makes a context on its GPU, whichever device the build is for."""
    return device, model_management.get_torch_device()


def _tell_pager(reserve: int) -> None:
    """Dynamic VRAM has a headroom of its own."""
    if memory_management.aimdo_enabled:
        from comfy_aimdo import control

        own = cli_args.args.reserve_vram
        control.lib.set_simple_vram_headroom(reserve + (_PAGER_HEADROOM if own is None else int(own * 2**30)))
