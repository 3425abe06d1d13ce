"""GGUF's block formats, each written so that it becomes a single kernel.

A block's bytes are given twice, as `octets` and as `halves` (float16), because changing a slice's dtype inside a graph
costs a copy. The arithmetic is in the halves' dtype and in the hosts' order, so that it rounds as theirs does. A result
has the block's values in order, in as many dimensions as they come in.
"""

# mypy: warn-return-any=False
# (torch does not say what `unflatten` returns)
from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def _fields(octets: Tensor, bits: int, *shape: int) -> Tensor:
    """Bytes as [n, ..., 1, k] give their fields of so many bits as [n, ..., 8 / bits, k], the lowest first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=octets.device)
    return (octets.unflatten(1, (*shape[:-1], 1, shape[-1])).int() >> shifts[:, None]) & (2**bits - 1)


def _signed(octets: Tensor) -> Tensor:
    return (octets.int() ^ 128) - 128


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    """[n, 2, 2, 8] from 4 bytes with each value's top bit, and 16 with the low nibbles."""
    tops = _fields(high, 1, 2, 2, 1).squeeze(4)
    return _fields(low, 4, 16).unflatten(2, (2, 8)) | tops << 4


def _scales_and_minimums(octets: Tensor, halves: Tensor) -> tuple[Tensor, Tensor]:
    """Each [n, 2, 2, 2, 1]. The first four have a byte each; the others a nibble, and the first ones' spare bits."""
    first, second, nibbles = octets[:, 4:16].int().unflatten(1, (3, 1, 2, 2, 1)).unbind(1)
    is_late = torch.arange(2, device=octets.device).view(2, 1, 1, 1) == 1
    scales = torch.where(is_late, nibbles & 15 | first >> 6 << 4, first & 63)
    minimums = torch.where(is_late, nibbles >> 4 | second >> 6 << 4, second & 63)
    return halves[:, 0, None, None, None, None] * scales, halves[:, 1, None, None, None, None] * minimums


def _q4_0(octets: Tensor, halves: Tensor) -> Tensor:
    return halves[:, :1, None] * (_fields(octets[:, 2:], 4, 16) - 8)


def _q4_1(octets: Tensor, halves: Tensor) -> Tensor:
    return halves[:, :1, None] * _fields(octets[:, 4:], 4, 16) + halves[:, 1:2, None]


def _q5_0(octets: Tensor, halves: Tensor) -> Tensor:
    return halves[:, :1, None, None] * (_five_bits(octets[:, 2:6], octets[:, 6:]) - 16)


def _q5_1(octets: Tensor, halves: Tensor) -> Tensor:
    return halves[:, :1, None, None] * _five_bits(octets[:, 4:8], octets[:, 8:]) + halves[:, 1:2, None, None]


def _q8_0(octets: Tensor, halves: Tensor) -> Tensor:
    return halves[:, :1] * _signed(octets[:, 2:])


def _q2_k(octets: Tensor, halves: Tensor) -> Tensor:
    both = octets[:, :16].int().unflatten(1, (2, 4, 2, 1))
    scale, minimum = halves[:, 40, None, None, None, None], halves[:, 41, None, None, None, None]
    return scale * (both & 15) * _fields(octets[:, 16:80], 2, 2, 32).unflatten(3, (2, 16)) - minimum * (both >> 4)


def _q3_k(octets: Tensor, halves: Tensor) -> Tensor:
    low, high = _fields(octets[:, 96:104], 4, 8), _fields(octets[:, 104:108], 2, 4)
    scales = (low.reshape(-1, 2, 4, 2, 1) | high.reshape(-1, 2, 4, 2, 1) << 4) - 32
    tops = _fields(octets[:, :32], 1, 32).unflatten(1, (2, 4))
    values = _fields(octets[:, 32:96], 2, 2, 32) - 4 * (1 - tops)
    return halves[:, 54, None, None, None, None] * scales * values.unflatten(3, (2, 16))


def _q4_k(octets: Tensor, halves: Tensor) -> Tensor:
    scales, minimums = _scales_and_minimums(octets, halves)
    return scales * _fields(octets[:, 16:], 4, 2, 2, 32) - minimums


def _q5_k(octets: Tensor, halves: Tensor) -> Tensor:
    scales, minimums = _scales_and_minimums(octets, halves)
    tops = _fields(octets[:, 16:48], 1, 32).unflatten(1, (2, 2, 2))
    return scales * (_fields(octets[:, 48:], 4, 2, 2, 32) | tops << 4) - minimums


def _q6_k(octets: Tensor, halves: Tensor) -> Tensor:
    low = _fields(octets[:, :128], 4, 2, 64).unflatten(3, (2, 2, 16))
    high = _fields(octets[:, 128:192], 2, 2, 32).unflatten(3, (2, 16)).unflatten(2, (2, 2))
    scales = _signed(octets[:, 192:208]).unflatten(1, (2, 2, 2, 2, 1))
    return halves[:, 104, None, None, None, None, None] * scales * ((low | high << 4) - 32)


class Format(NamedTuple):
    bytes: int  # of a block
    values: Any  # from octets and halves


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
        self.size, self.values = FORMATS[kind]

    def forward(self, octets: Tensor, halves: Tensor, working: torch.dtype, dtype: torch.dtype) -> Tensor:
        if (octets.shape[1], halves.shape[1]) != (self.size, self.size // 2):  # makes both constants of the graph
            raise ValueError("these are not blocks of this type")
        values: Tensor = self.values(octets, halves.to(working))
        return values.to(dtype)
