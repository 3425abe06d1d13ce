"""The one form in which tensors enter a graph."""

from __future__ import annotations

import torch
from torch import Tensor

_MAX_BROADCAST_BYTES = 256 * 2**20


def is_too_broadcast(tensor: Tensor) -> bool:
    """Whether `standard_alias` would blow an expanded tensor up to where it could exhaust the memory."""
    return tensor.nbytes > _MAX_BROADCAST_BYTES and tensor.nbytes > tensor.untyped_storage().nbytes()


def standard_alias(tensor: Tensor) -> Tensor:
    """A new contiguous tensor on the same memory, or on a copy where the layout is another.

    Dynamo guards on strides (those of size-1 dimensions too), on the storage offset, and on whether a
    tensor was made in inference mode. None of these may split a bucket.
    """
    if tensor.storage_offset() or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.new_empty(0).set_(tensor.untyped_storage(), 0, tensor.shape, [])
