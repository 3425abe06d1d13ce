"""When a host can spare what for a build."""

from __future__ import annotations

import math

import torch


class Schedule:
    """For a plain Python process, which is never known to be idle."""

    has_idle_time = False  # whether the host calls `Builder.idle_work`
    keeps_process_alive = True  # until its builds are done, or a short script would never get a bucket

    def wake(self) -> None:
        """There is `Builder.idle_work`."""

    def free(self, device: torch.device, needed: int) -> None:
        """Has the idle host make this much room now."""

    def reserve(self, device: torch.device, needed: int) -> None:
        """Asks the host to make this much room and to keep it, until it is asked for none."""

    def has_room(self, device: torch.device, needed: int) -> bool:
        """Whether a worker may have this many more bytes on the device."""
        return free_bytes(device) >= needed


def free_bytes(device: torch.device) -> float:
    return math.inf if device.type == "cpu" else float(torch.get_device_module(device).mem_get_info(device)[0])
