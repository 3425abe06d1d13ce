"""Wan spreads its timesteps in one way if they divide the tokens, and in another if not. One graph does both."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...shape_cache.compiler import Substitute

_SIZES = [(steps, tokens) for steps in (1, 2, 3, 5) for tokens in range(1, 17)]


def substitute(module: str, name: str, value: Any) -> Substitute | None:
    is_wans = name == "repeat_e" and module.startswith("comfy.ldm.wan.")
    is_own = is_wans and getattr(value, "__globals__", {}).get("__name__") == "comfy.ldm.wan.model"
    return Substitute(spread) if is_own and _is_equal(value) else None


def spread(module: str, name: str, steps: Tensor, x: Tensor) -> Tensor:
    count, tokens = steps.size(1), x.size(1)
    if count == 1 or tokens // count == 1:
        return steps
    return steps[:, torch.arange(tokens, device=steps.device) // ((tokens + count - 1) // count)]


@functools.cache
def _is_equal(function: Callable[..., Tensor]) -> bool:
    """Another ComfyUI may spread them otherwise."""
    calls = (
        (torch.arange(steps, device="cpu")[None], torch.empty(1, tokens, device="cpu")) for steps, tokens in _SIZES
    )
    try:
        return all(function(*call).tolist() == spread("", "", *call).tolist() for call in calls)
    except (TypeError, IndexError, RuntimeError):
        return False
