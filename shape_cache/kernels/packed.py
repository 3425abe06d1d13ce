"""How a host asks for a GGUF weight to be unpacked by the bucket of its type."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Packed(NamedTuple):
    kind: str
    data: Tensor  # plain, and on the device that computes
    shape: tuple[int, ...]
    working: torch.dtype  # in which the host scales the values
    dtype: torch.dtype


class Unpacker(Protocol):
    def __call__(
        self,
        packed: Packed,
        by_host: Callable[[], Tensor],
        code: Hashable,
        patch: Callable[[Tensor], None] | None = None,
    ) -> Tensor | None:
        """The weight, or None where the host has to see to the layer.

        `by_host` makes it with the host's `code`, for the first weight of each kind. `patch` adds its LoRAs.
        """
