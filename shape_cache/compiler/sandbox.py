"""Stops code before it does what the rest of a job would notice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Sandbox(TorchDispatchMode):
    """For one thread. A random draw raises, and so does a write to a tensor that it protects."""

    def __init__(self) -> None:
        super().__init__()
        self._protected: set[int] = set()

    def protect(self, tensor: Tensor) -> Tensor:
        if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta:
            self._protected.add(tensor.untyped_storage().data_ptr())
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_dropout_off(func, args):
            raise PermissionError("it draws random numbers")
        if func._schema.is_mutable:
            written = (item for item in tree_leaves([args[:1], (kwargs or {}).get("out")]) if isinstance(item, Tensor))
            if any(item.numel() and item.untyped_storage().data_ptr() in self._protected for item in written):
                raise PermissionError("it writes to a tensor of the model")
        return func(*args, **(kwargs or {}))


def _is_dropout_off(func: Any, args: Any) -> bool:
    """Attention counts as seeded for its dropout."""
    return "attention" in func.name() or (func is torch.ops.aten.dropout.default and not args[2])
