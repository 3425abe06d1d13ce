"""A graph is promised the shape, dtype and device of what live code gives it. This holds live code to that."""

from __future__ import annotations

import torch
from torch import Tensor

from ..compiler import Site
from ..compiler.opaque import ALIGNMENT, ATTENTION
from ..errors import Miss


class BrokenPromise(Exception):
    """Live code has given what the graph cannot go on with."""

    def __init__(self, words: str, site: Site, result: Tensor, changed_input: Tensor | None = None) -> None:
        super().__init__(words)
        self.site, self.result, self.changed_input = site, result, changed_input


class OverwrittenInput(BrokenPromise, Miss):
    """It says nothing against the bucket."""


def promised(result: Tensor, site: Site, shape: tuple[int, ...], device: torch.device | None) -> Tensor:
    if result.shape != shape or result.dtype is not site.dtype or result.device != device:
        raise BrokenPromise(
            f"{ATTENTION if site.kind == ATTENTION else site.target} returned {result.dtype} {list(result.shape)} "
            f"on {result.device}, where the graph expects {site.dtype} {list(shape)} on {device}",
            *(site, result),
        )
    if result.is_contiguous() and not result.data_ptr() % ALIGNMENT:
        return result
    return result.clone(memory_format=torch.contiguous_format)
