"""Lets like GPUs share a bucket. All that is stored speaks of the first, and code is pointed at its own as it loads."""

from __future__ import annotations

import re

import torch

_IN_SOURCE = re.compile(
    r"""(?:\b(?:_DeviceGuard|set_device|get_raw_stream)\("""
    r"""|type='(?:cuda|xpu)', index=|['"](?:cuda|xpu):)(?P<index>\d+)"""
)


def portable(device: torch.device) -> torch.device:
    return torch.device(device.type, 0) if device.index else device


def pointed_at(source: str, index: int) -> str:
    """Generated code, or a device's name in quotes, for the GPU of this index."""
    return _IN_SOURCE.sub(lambda found: found[0].removesuffix(found["index"]) + str(index), source)
