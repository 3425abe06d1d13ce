"""Rotary position embedding as torch operations, so that a build can fuse it with the norm before it.

On a CPU comfy-kitchen's custom op is itself several passes of eager torch. On a GPU it is one kernel, and stays.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def decompositions() -> dict[Any, Any]:
    known = {"apply_rope": _rotate_both, "apply_rope1": _rotate}
    kitchen = torch.ops.comfy_kitchen
    return {getattr(kitchen, name).default: function for name, function in known.items() if hasattr(kitchen, name)}


def _rotate(x: Tensor, rotations: Tensor) -> Any:
    """`x` is [..., 2n] and `rotations` [..., n, 2, 2]: a matrix for each pair of neighbouring features."""
    if x.ndim != 4 or rotations.ndim != 6 or not (rotations.shape[2] == 1 or rotations.shape[2] == x.shape[2]):
        return NotImplemented  # the op cuts a longer table to fit
    if tuple(rotations.shape[3:]) != (x.shape[3] // 2, 2, 2):
        return NotImplemented
    even, odd = x.to(rotations.dtype).unflatten(3, (-1, 2)).unbind(4)
    rows = [row[..., 0] * even + row[..., 1] * odd for row in rotations.unbind(4)]
    return torch.stack(rows, 4).flatten(3).to(x.dtype)


def _rotate_both(query: Tensor, key: Tensor, rotations: Tensor) -> Any:
    both = _rotate(query, rotations), _rotate(key, rotations)
    return NotImplemented if any(item is NotImplemented for item in both) else both
