"""GELU as a build gets it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def gelu(usual: Any, input: Tensor, approximate: str = "none") -> Any:
    """On a CPU tanh costs twice what exp does, and (1 + tanh(u)) / 2 is exactly sigmoid(2u)."""
    if approximate != "tanh" or not input.is_cpu:
        return usual(input, approximate=approximate)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    return (x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))).to(input.dtype)
