"""The one form in which tensors enter a graph."""

from __future__ import annotations

import torch
from torch import Tensor

_MAX_BROADCAST_BYTES = 256 * 2**20


def is_too_broadcast(tensor: Tensor) -> bool:
    """Whether `dense` would blow an expanded tensor up to where it could exhaust the memory."""
    return tensor.nbytes > _MAX_BROADCAST_BYTES and tensor.nbytes > tensor.untyped_storage().nbytes()


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy where its memory is not its values in order."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def standard_alias(tensor: Tensor) -> Tensor:
    """A new contiguous tensor on the same memory, or on a copy where the layout is another.

    Dynamo guards on strides (those of size-1 dimensions too), on the storage offset, and on whether a
    tensor was made in inference mode. None of these may split a bucket.
    """
    if tensor.is_meta:
        return tensor.new_empty(tensor.shape)
    tensor = dense(tensor)
    # A slice is a storage of its own on the same memory. Dynamo takes two tensors on one storage for overwritten.
    storage = tensor.untyped_storage()[int(tensor.storage_offset()) * tensor.element_size() :]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, [])


def own_weight(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A block's bare weights change device with the load state; the graph must not see that."""
    weight = weight.detach().to(device)
    if type(weight) is not Tensor:
        return weight
    # Widening fp8 is exact. It gives one bucket with and without fp8, which Triton lacks on older cards.
    is_fp8 = weight.is_floating_point() and weight.element_size() == 1
    return standard_alias(weight.to(dtype) if is_fp8 else weight)


def overlap(one: Tensor, other: Tensor) -> bool:
    (start, end), (other_start, other_end) = _extent(one), _extent(other)
    return one.device == other.device and other_start < end and start < other_end


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
