"""GGUF's block formats, each written so that it becomes a single kernel.

A block's bytes are given twice, as `octets` and as `halves` (float16), because changing a slice's dtype inside a graph
costs a copy. The arithmetic is in the hosts' order, and is rounded where theirs is. A result has the block's values in
order, in as many dimensions as they come in.
"""

# mypy: warn-return-any=False
# (torch does not say what `unflatten` returns)
from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def _fields(octets: Tensor, bits: int, *shape: int) -> Tensor:
    """Bytes as [n, ..., 1, k] give their fields of so many bits as [n, ..., 8 / bits, k], the lowest first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=octets.device)[:, None]
    masked = octets.unflatten(1, (*shape[:-1], 1, shape[-1])) & (2**bits - 1 << shifts).to(torch.uint8)
    return masked.float() * ((128 >> shifts).float() * 2**-7)  # a CPU has no instruction that shifts bytes


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    """[n, 2, 2, 8] from 4 bytes with each value's top bit, and 16 with the low nibbles."""
    tops = _fields(high, 1, 2, 2, 1).squeeze(4)
    return _fields(low, 4, 16).unflatten(2, (2, 8)) + tops * 16


def _six_bits(octets: Tensor) -> tuple[Tensor, Tensor]:
    """Each [n, 2, 2, 2, 1]. The first four have a byte each; the others a nibble, and the first ones' spare bits."""
    # As int16, which a CPU takes one by one: loading a vector of four bytes costs more.
    first, second, nibbles = octets.short().unflatten(1, (3, 1, 2, 2, 1)).unbind(1)
    is_late = torch.arange(2, device=octets.device).view(2, 1, 1, 1) == 1
    scales = torch.where(is_late, nibbles & 15 | first >> 6 << 4, first & 63)
    return scales, torch.where(is_late, nibbles >> 4 | second >> 6 << 4, second & 63)


@dataclass
class Parts:
    """A value is `scale * (integer - zero) + offset`. Those two are halves, perhaps times small integers."""

    integers: Tensor  # in any dtype
    zero: int
    scale: int  # its place among the halves
    scale_factors: Tensor | None = None
    offset: int | None = None
    offset_factors: Tensor | None = None


def _q4_0(octets: Tensor) -> Parts:
    return Parts(_fields(octets[:, 2:], 4, 16), 8, 0)


def _q4_1(octets: Tensor) -> Parts:
    return Parts(_fields(octets[:, 4:], 4, 16), 0, 0, None, 1)


def _q5_0(octets: Tensor) -> Parts:
    return Parts(_five_bits(octets[:, 2:6], octets[:, 6:]), 16, 0)


def _q5_1(octets: Tensor) -> Parts:
    return Parts(_five_bits(octets[:, 4:8], octets[:, 8:]), 0, 0, None, 1)


def _q8_0(octets: Tensor) -> Parts:
    return Parts(octets[:, 2:] ^ 128, 128, 0)


def _q2_k(octets: Tensor) -> Parts:
    both = octets[:, :16].int().unflatten(1, (2, 4, 2, 1))
    return Parts(_fields(octets[:, 16:80], 2, 2, 32).unflatten(3, (2, 16)), 0, 40, both & 15, 41, -(both >> 4))


def _q3_k(octets: Tensor) -> Parts:
    low, high = _fields(octets[:, 96:104], 4, 8), _fields(octets[:, 104:108], 2, 4)
    factors = low.reshape(-1, 2, 4, 2, 1) + high.reshape(-1, 2, 4, 2, 1) * 16 - 32
    tops = _fields(octets[:, :32], 1, 32).unflatten(1, (2, 4))
    return Parts((_fields(octets[:, 32:96], 2, 2, 32) + tops * 4).unflatten(3, (2, 16)), 4, 54, factors)


def _q4_k(octets: Tensor) -> Parts:
    scales, minimums = _six_bits(octets[:, 4:16])
    return Parts(_fields(octets[:, 16:], 4, 2, 2, 32), 0, 0, scales, 1, -minimums)


def _q5_k(octets: Tensor) -> Parts:
    scales, minimums = _six_bits(octets[:, 4:16])
    tops = _fields(octets[:, 16:48], 1, 32).unflatten(1, (2, 2, 2))
    return Parts(_fields(octets[:, 48:], 4, 2, 2, 32) + tops * 16, 0, 0, scales, 1, -minimums)


def _q6_k(octets: Tensor) -> Parts:
    low = _fields(octets[:, :128], 4, 2, 64).unflatten(3, (2, 2, 16))
    high = _fields(octets[:, 128:192], 2, 2, 32).unflatten(3, (2, 16)).unflatten(2, (2, 2))
    factors = (octets[:, 192:208].int() ^ 128) - 128
    return Parts(low + high * 16, 32, 104, factors.unflatten(1, (2, 2, 2, 2, 1)))


class Format(NamedTuple):
    bytes: int  # of a block
    parts: Any  # from its octets


FORMATS = {
    "Q4_0": Format(18, _q4_0),
    "Q4_1": Format(20, _q4_1),
    "Q5_0": Format(22, _q5_0),
    "Q5_1": Format(24, _q5_1),
    "Q8_0": Format(34, _q8_0),
    "Q2_K": Format(84, _q2_k),
    "Q3_K": Format(110, _q3_k),
    "Q4_K": Format(144, _q4_k),
    "Q5_K": Format(176, _q5_k),
    "Q6_K": Format(210, _q6_k),
}


class Unpack(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.size, self.parts = FORMATS[kind]

    def forward(self, octets: Tensor, halves: Tensor, working: torch.dtype, dtype: torch.dtype) -> Tensor:
        if (octets.shape[1], halves.shape[1]) != (self.size, self.size // 2):  # makes both constants of the graph
            raise ValueError("these are not blocks of this type")
        parts = self.parts(octets)

        def rounded(values: Tensor) -> Tensor:
            return values.to(working).float()

        def half(place: int, factors: Tensor | None) -> Tensor:
            value = halves[:, place].to(working).float().view(-1, *[1] * (parts.integers.ndim - 1))
            value = value if factors is None else rounded(value * factors.float())
            # This gives it a buffer. A CPU's loop over the values would work each scale out again.
            return value.as_strided(value.shape, value.stride()) if value.is_cpu else value

        values = rounded(half(parts.scale, parts.scale_factors) * (parts.integers.float() - parts.zero))
        if parts.offset is not None:
            values = rounded(values + half(parts.offset, parts.offset_factors))
        return values.to(dtype)
