"""A tensor without its data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(eq=False)
class TensorOutline:
    """It answers what a binding asks of a tensor, so a check of a sketch takes no memory on the device."""

    stands_for: type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def size(self) -> tuple[int, ...]:
        return self.shape

    def zeros(self) -> Tensor:
        length = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        data = torch.zeros(length, dtype=self.dtype, device=self.device)
        tensor = data.new_empty(0).set_(data.untyped_storage(), 0, self.shape, self.strides)
        return nn.Parameter(tensor, requires_grad=False) if self.stands_for is nn.Parameter else tensor


def class_of(value: Any) -> type:
    return value.stands_for if type(value) is TensorOutline else type(value)
