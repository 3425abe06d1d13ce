"""What the engine asks of a host. This base class is plain PyTorch; an adapter overrides what differs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .compiler import Inline, Operation, Site, Tuning
from .compiler.modules import unpatched_parameters
from .layers import layer_kind
from .stock import Place
from .workload import Workload

if TYPE_CHECKING:
    from .call import Call
    from .run import Run
    from .serving import Quick, Visit

# Of the graphs that call out to a host. It goes up when the same trace is built into something else, so that each model
# warms up afresh.
_GRAPH_FORM = "2"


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

    def ingredients(self) -> dict[str, str]:
        """What the host adds to a bucket's key."""
        return {"Shape Cache's graph form": _GRAPH_FORM} if self.manages_weights else {}

    def tuning(self, device: torch.device) -> Tuning:
        return Tuning()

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

    def is_patched(self, layer: nn.Module) -> bool:
        """Whether a hook, or a method on the instance, runs when a managed layer is called."""
        return unpatched_parameters(layer) is None

    def code_of(self, layer: nn.Module) -> list[Place]:
        """The functions on which `stand_in` and `layer` rely. A shortcut holds only while they stay the same."""
        return []

    def code_of_calls(self) -> list[Place]:
        """As `code_of`, for `inline_attention` and `quick`."""
        return []

    def state_of(self, part: nn.Module) -> Callable[[Any], Hashable] | None:
        """A function that reads whatever else of this part of a block decides `check` or `stand_in`."""
        return None

    def layer(self, site: Site, layer: nn.Module, live: Operation, run: Run | None) -> Operation:
        """The operation for layers of this one's class. `live` calls the layer, which is always right."""
        return live

    def quick(self, site: Site, layer: nn.Module) -> Quick | None:
        """For layers of this one's class, while `code_of` stays the same."""
        return None

    def has_patches(self, options: Any) -> bool:
        """Whether foreign code may run inside a block with these options, and change a layer before its call."""
        return False

    def weights(self, layer: nn.Module, site: Site) -> list[Tensor]:
        """A managed norm's weight, and its bias if it has one, patched. They must last until the block has run."""
        raise LookupError("this host manages no weights")

    def unpatched_layer(self, layer: nn.Module) -> dict[str, Any]:
        """Attributes under which a managed layer runs no stateful patch and does not round its input."""
        return {}

    def has_effects(self, layer: nn.Module) -> bool:
        """Whether foreign code runs in a call of this managed layer, which must then not be repeated."""
        return self.is_patched(layer)

    def rewinder(self, layers: Sequence[nn.Module]) -> Callable[[], None]:
        """A function after which these managed layers compute as they would now, though they have been called."""
        return lambda: None

    # Calls

    def workload(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workload | None:
        """The size of a call of the whole model, where its arguments tell."""
        return None

    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A block's keyword arguments, with one spelling for those that mean the same."""
        return kwargs

    def check(self, call: Call, scope: str) -> None:
        """Raises Miss to run a call eagerly, or the host's cancel. A call that takes a shortcut is not asked about."""

    def options_state(self, options: Any) -> Hashable:
        """Equal for options that `check`, `traced_options` and `attention` treat alike."""
        return None

    def traced_options(self, call: Call) -> Any:
        """The options as the graph sees them."""
        return call.options

    def unpatched_options(self, call: Call) -> Any:
        """The options without the patches that `attention` would reach."""
        return call.options

    def has_attention_patches(self, options: Any) -> bool:
        """Whether foreign code may run in `attention`."""
        return False

    def attention(self, site: Site, call: Call) -> Callable[[Visit, list[Tensor]], Tensor]:
        """What runs an attention call that the graph leaves out. No kernel overwrites its tensors or its result."""
        raise LookupError(f"this host has no attention {site.target}")

    def inline_attention(self, site: Site, call: Call) -> Inline | None:
        """What does the same as `attention` in any call that the same shortcut takes."""
        return None

    # The process

    def unrecorded(self) -> contextlib.AbstractContextManager[Any]:
        """Entered, never twice, for work that later calls do not repeat: builds, restores, tuning and checks."""
        return contextlib.nullcontext()

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
        """A function, and its arguments, that a build worker calls before it imports any of the host's models."""
        return None

    #: Raises the host's cancel if the user has asked for it. With it, a job does not wait for the end of a build.
    check_cancel: Callable[[], None] | None = None

    def after_failed_call(self) -> None:
        """Clears up after a model call that has raised, and is about to be made again."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, (torch.OutOfMemoryError, MemoryError))

    def must_raise(self, error: Exception) -> bool:
        """Whether an error belongs to the host (cancel, out of memory), so that no eager retry may hide it."""
        return self.is_out_of_memory(error)
