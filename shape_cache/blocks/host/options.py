"""What a host passes to its blocks besides tensors: its own state, its patches, and its attention."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from ...compiler import Inline, Site
from ..arguments import Arguments
from ..stock import Place


class Visit:
    """One call of a block, as its attention sees it."""

    __slots__ = ("args", "attention_calls", "block", "kwargs", "options", "state")

    def __init__(self, block: nn.Module, options: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.block, self.options, self.args, self.kwargs = block, options, args, kwargs
        self.state: dict[str, Any] = {}  # what the host keeps from one attention call to the next
        self.attention_calls = 0  # that have ended


Attend = Callable[[Visit, list[Tensor]], Tensor]


class Options:
    #: The block argument that carries the host's own state. It is no part of a call's shapes.
    argument: str | None = None

    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A block's keyword arguments, with one spelling for those that mean the same."""
        return kwargs

    def for_a_probe(self, name: str, value: Any) -> Any:
        """An argument of the whole model, without what would make an extra call of it change anything."""
        return value

    def check(self, block: nn.Module, forward: Any, arguments: Arguments, scope: str) -> None:
        """Raises Miss to run a call eagerly, or the host's cancel. A call that takes a shortcut is not asked about."""

    def state(self, options: Any) -> Hashable:
        """Equal for options that `check`, `traced` and `attention` treat alike."""
        return None

    def traced(self, block: nn.Module, options: Any) -> Any:
        """The options as the graph sees them."""
        return options

    def unpatched(self, block: nn.Module, options: Any) -> Any:
        """The options without the patches that `attention` would reach."""
        return options

    def has_patches(self, options: Any) -> bool:
        """Whether foreign code may run inside a block with these options, and change a layer before its call."""
        return False

    def has_attention_patches(self, options: Any) -> bool:
        """Whether foreign code may run in `attention`."""
        return False

    def attention(self, site: Site, block: nn.Module, options: Any) -> Attend:
        """What runs an attention call that the graph leaves out. No kernel overwrites its tensors or its result."""
        raise LookupError(f"this host has no attention {site.target}")

    def inline_attention(self, site: Site, block: nn.Module, options: Any) -> Inline | None:
        """What does the same as `attention` in any call that the same shortcut takes."""
        return None

    def code_of_calls(self) -> list[Place]:
        """As `Layers.code_of`, for what every block relies on."""
        return []
