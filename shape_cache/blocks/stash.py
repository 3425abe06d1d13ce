"""Copies of tensors that take none of a device's memory, which the job may have filled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy
import torch
from torch import Tensor


def stashed(tensor: Tensor) -> Tensor:
    """In main memory, and outside torch's allocator, whose figures on a CPU are then those of a GPU."""
    if not tensor.numel():
        return tensor.cpu()
    memory = torch.from_numpy(numpy.empty(tensor.nbytes, numpy.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


class Stash:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.copies = {name: stashed(tensor) for name, tensor in tensors.items()}

    def put_back(self, names: Iterable[str]) -> None:
        with torch.inference_mode():  # in which any tensor may be written to
            for name in names:
                tensor = self._tensors[name]
                if tensor.nbytes <= tensor.untyped_storage().nbytes():  # a broadcast one cannot have been written to
                    tensor.copy_(self.copies[name])
