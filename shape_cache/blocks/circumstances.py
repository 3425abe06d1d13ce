"""Tells apart the situations in which a block may fail to trace, so that one failure does not stand for another."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from ..compiler.modules import has_hooks
from .architecture import methods
from .arguments import Arguments
from .host import Layers


def circumstances_of(block: nn.Module, forward: Any, call: Arguments, layers: Layers) -> Hashable:
    """What decides, sizes apart, whether the block can be traced: its code, hooks, switches and arguments."""

    def switches(values: dict[str, Any]) -> tuple[Any, ...]:
        return tuple((name, value) for name, value in values.items() if value is None or type(value) in (bool, str))

    def helpers(values: dict[str, Any]) -> tuple[Any, ...]:
        """Such as an attention processor."""
        called = ((name, value) for name, value in values.items() if callable(value) and name != "forward")
        return tuple((name, _code_of(value), switches(getattr(value, "__dict__", {}))) for name, value in called)

    own = [part for part in block.modules() if not layers.manages(part)]
    forwards = [_code_of(forward if part is block else part.forward) for part in own]
    parts = *forwards, *((has_hooks(part), switches(vars(part)), helpers(vars(part))) for part in own)
    code = frozenset(method.__code__ for cls in set(map(type, own)) for method in methods(cls))
    arguments = tuple(call.shapes.tensors.items()), switches(call.leaves), helpers(call.leaves)
    return parts, code, arguments, tuple(call.options or ())


def _code_of(forward: Callable[..., Any]) -> Hashable:
    called = forward if hasattr(forward, "__code__") else type(forward).__call__
    return type(forward).__qualname__, getattr(called, "__code__", None)
