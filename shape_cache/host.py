"""What the engine asks of a host. This base class is plain PyTorch; an adapter overrides what differs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .layers import layer_kind
from .workload import Workload

if TYPE_CHECKING:
    from .call import Call


class Host:
    #: The host moves, casts and patches weights at will, so graphs must not hold any.
    manages_weights = False
    #: The block argument that carries the host's own state. It is no part of a call's shapes.
    options_argument: str | None = None
    #: Where the host keeps hooks on a module. They run outside its `forward`, and may lead to the whole model.
    hook_attributes: tuple[str, ...] = ()

    def blocks(self, model: nn.Module, scope: str) -> dict[str, nn.Module] | None:
        """By path, what to compile in a model for which discovery would choose badly."""
        return None

    def packages(self) -> dict[str, str]:
        """Key ingredients for the host's custom-op packages."""
        return {}

    def decompositions(self, device: torch.device) -> dict[Any, Any]:
        """By custom op: a function of torch operations that a build may put in its place, in order to fuse it."""
        return {}

    # Layers

    def manages(self, layer: nn.Module) -> bool:
        """Whether this layer's weights must stay outside the graph."""
        return False

    def described(self, layer: nn.Module) -> nn.Module:
        """The module whose class and sizes say what a managed layer computes, such as the one inside an adapter."""
        return layer

    def stand_in(self, layer: nn.Module) -> type[nn.Module]:
        """The class that is traced for a managed layer: one from `layers`, or torch's own if it has no weights."""
        return layer_kind(self.described(layer))

    def disguise(self, stand_in: nn.Module, device: torch.device) -> None:
        """Lets the host's own functions, which would read a layer's weights, be traced on its stand-in."""

    def weights(self, layer: nn.Module, like: Tensor) -> Tensor:
        """A managed norm's weight, and its bias if it has one, patched, cast and stacked in a new tensor."""
        raise LookupError("this host manages no weights")

    def unpatched_layer(self, layer: nn.Module) -> dict[str, Any]:
        """Attributes under which a managed layer runs no stateful patch and does not round its input."""
        return {}

    def can_repeat(self, layer: nn.Module) -> bool:
        """Whether a second call of this managed layer, as it is now, would compute what the first did."""
        return True

    # Calls

    def workload(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workload | None:
        """The size of a call of the whole model, where its arguments tell."""
        return None

    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A block's keyword arguments, with one spelling for those that mean the same."""
        return kwargs

    def check(self, call: Call, scope: str) -> None:
        """Called before each region call. Raises Miss to run it eagerly, or the host's cancel."""

    def traced_options(self, call: Call) -> Any:
        """The options as the graph sees them."""
        return call.options

    def unpatched_options(self, call: Call) -> Any:
        """The options without the patches that `call_opaque` would reach."""
        return call.options

    def call_opaque(self, call: Call, target: str, tensors: list[Tensor]) -> Tensor:
        """Runs an operation that `traced_options` kept out of the graph.

        The graph reuses the buffers of `tensors` and of the result, so a patch must get copies.
        """
        raise LookupError(f"this host has no operation {target}")

    # The process

    def unrecorded(self) -> contextlib.AbstractContextManager[Any]:
        """Entered, never twice, for work that later calls do not repeat: builds, restores, tuning and checks."""
        return contextlib.nullcontext()

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
        """A function, and its arguments, that a build worker calls before it imports any of the host's models."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, (torch.OutOfMemoryError, MemoryError))

    def must_raise(self, error: Exception) -> bool:
        """Whether an error belongs to the host (cancel, out of memory), so that no eager retry may hide it."""
        return self.is_out_of_memory(error)
