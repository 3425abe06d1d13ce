"""How a host keeps its layers' weights, and how a running graph calls those layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...compiler import Operation, Site
from ...compiler.modules import unpatched_parameters
from ...kernels.packed import Unpacker
from ..quick import Quick
from ..stand_ins import layer_kind
from ..stock import Place


class Layers:
    #: The host moves, casts and patches weights at will, so graphs must not hold any.
    manages_weights = False
    #: Where the host keeps hooks on a module. They run outside its `forward`, and may lead to the whole model.
    hook_attributes: tuple[str, ...] = ()

    def manages(self, layer: nn.Module) -> bool:
        """Whether this layer's weights must stay outside the graph."""
        return False

    def described(self, layer: nn.Module) -> nn.Module:
        """The module whose class and sizes say what a managed layer computes, such as the one inside an adapter."""
        return layer

    def stand_in(self, layer: nn.Module) -> type[nn.Module]:
        """The class that is traced for a managed layer: one of the `stand_ins`, or torch's own if it has no weights."""
        return layer_kind(self.described(layer))

    def disguise(self, stand_in: nn.Module, device: torch.device) -> None:
        """Lets the host's own functions, which would read a layer's weights, be traced on its stand-in."""

    def usual_functions(self) -> dict[str, Any]:
        """By name, what counts as the blocks' code for the globals that a graph calls live, whatever they are."""
        return {}

    def features_on(self, part: nn.Module) -> list[str]:
        """By the names that users know, the host's own features that have hooked this part."""
        return []

    def is_patched(self, layer: nn.Module) -> bool:
        """Whether a hook, or a method on the instance, runs when a managed layer is called."""
        return unpatched_parameters(layer) is None

    def has_effects(self, layer: nn.Module) -> bool:
        """Whether foreign code runs in a call of this managed layer, which must then not be repeated."""
        return self.is_patched(layer)

    def unpatched(self, layer: nn.Module) -> dict[str, Any]:
        """Attributes under which a managed layer runs no stateful patch and does not round its input."""
        return {}

    def code_of(self, layer: nn.Module) -> list[Place]:
        """The functions on which `stand_in`, `operation` and `quick` rely. A shortcut holds while they stay."""
        return []

    def state_of(self, part: nn.Module) -> Callable[[Any], Hashable] | None:
        """A function that reads whatever else of this part of a block decides `stand_in` or `Options.check`."""
        return None

    def operation(self, site: Site, layer: nn.Module, live: Operation, unpack: Unpacker | None) -> Operation:
        """For layers of this one's class. `live` calls the layer. Without `unpack` none of its code may be skipped."""
        return live

    def quick(self, site: Site, layer: nn.Module) -> Quick | None:
        """For layers of this one's class."""
        return None

    def weights(self, layer: nn.Module, site: Site) -> list[Tensor]:
        """A managed norm's weight, and its bias if it has one, patched. They must last until the block has run."""
        raise LookupError("this host manages no weights")

    def rewinder(self, layers: Sequence[nn.Module]) -> Callable[[], None]:
        """A function after which these managed layers compute as they would now, though they have been called."""
        return lambda: None
