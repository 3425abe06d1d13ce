"""Times work on a device without making the host wait for that device."""

from __future__ import annotations

import time
from typing import Any

import torch


class Stopwatch:
    """A GPU runs behind the host, so there the clock is a pair of events in its stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._mark()

    @staticmethod
    def works_on(device: torch.device) -> bool:
        if device.type == "cuda":
            return not torch.cuda.is_current_stream_capturing()
        return device.type in ("cpu", "xpu")

    def stop(self) -> None:
        self._end = self._mark()

    @property
    def ready(self) -> bool:
        """Whether `seconds` would answer at once."""
        return isinstance(self._end, float) or bool(self._end.query())

    def seconds(self) -> float:
        if isinstance(self._end, float):
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        module = torch.get_device_module(self._device)
        event = module.Event(enable_timing=True)
        event.record(module.current_stream(self._device))
        return event
