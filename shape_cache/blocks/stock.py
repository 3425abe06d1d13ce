"""Tells whether a host's code is as the host ships it. Only such code may be skipped, or computed in a graph."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

Place = tuple[Any, str]  # a class or a Python module, and the name of a function on it


def places(cls: type, names: Iterable[str]) -> list[Place]:
    """Wherever one of these methods is, or could be put so that it hides another."""
    return [(base, name) for name in names for base in cls.__mro__[:-1] if name in dir(base)]


def has_stock_methods(cls: type, names: Iterable[str], known: Collection[type]) -> bool:
    """Whether these methods are those of the `known` classes and of `nn.Module`, and none has been replaced."""
    definers = [(base, name) for name in names for base in cls.__mro__[:-1] if name in vars(base)]
    used = (place for place in definers if place != (nn.Module, "forward"))  # that one only raises
    return all((base is nn.Module or base in known) and is_stock(base, name) for base, name in used)


def is_stock(owner: Any, name: str) -> bool:
    """A replacement may copy the names of a function, but not its globals, nor its code's name and file."""
    function = vars(owner).get(name)
    if type(function) is not FunctionType:
        return False
    scope, code = function.__globals__, function.__code__
    return (
        scope.get("__name__") == (owner.__name__ if isinstance(owner, ModuleType) else owner.__module__)
        and code.co_name == ("_wrapped_call_impl" if name == "__call__" else name)
        and (isinstance(owner, ModuleType) or function.__qualname__ == f"{owner.__qualname__}.{code.co_name}")
        and _stem(code.co_filename) == _stem(scope.get("__file__", ""))
    )


@functools.lru_cache(maxsize=256)
def _stem(file: str) -> str:
    return PurePath(file).stem
