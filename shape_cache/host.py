"""What the engine asks of a host. This base class is plain PyTorch; an adapter overrides what differs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class Host:
    #: The host moves, casts and patches weights at will, so graphs must not hold any.
    manages_weights = False
    #: The block argument that carries the host's own state. It is no part of a call's shapes.
    options_argument: str | None = None

    def manages(self, layer: nn.Module) -> bool:
        """Whether this layer must be called live, outside the graph."""
        return False

    def plain_class(self, layer: nn.Module) -> type[nn.Module] | None:
        """For a managed layer with no weights: the torch class that computes the same and may be traced."""
        return None

    def packages(self) -> dict[str, str]:
        """Key ingredients for the host's custom-op packages."""
        return {}

    def check(self, block: nn.Module, options: Any, scope: str) -> None:
        """Called before each region call. Raises Miss to run it eagerly, or the host's cancel."""

    def traced_options(self, options: Any) -> Any:
        """The options as the graph sees them."""
        return options

    def runs_foreign_code(self, options: Any) -> bool:
        """Whether `call_opaque` would reach a patch, which may keep state or keep its tensors."""
        return False

    def call_opaque(self, target: str, tensors: list[Tensor], options: Any) -> Tensor:
        """Runs an operation that `traced_options` kept out of the graph."""
        raise LookupError(f"this host has no operation {target}")

    def must_raise(self, error: Exception) -> bool:
        """Whether an error belongs to the host (cancel, out of memory), so that no eager retry may hide it."""
        return isinstance(error, (torch.OutOfMemoryError, MemoryError))
