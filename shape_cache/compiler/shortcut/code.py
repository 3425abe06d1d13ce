"""The lines of a function that returns None at the first thing which is not as expected."""

from __future__ import annotations

import keyword
from types import ModuleType
from typing import Any

import torch

from ..checklist import may_keep
from ..identity import identity


class Code:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # in order, and each once
        self.constants: dict[str, Any] = {"identity": identity}
        self._names: dict[int, str] = {}
        self._variables: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, str):
            return repr(value)
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def let(self, expression: str) -> str:
        """A variable with this value. The same text is evaluated only once."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.lines[f"{self._variables[expression]} = {expression}"] = None
        return self._variables[expression]

    def require(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return None"] = None

    def require_type(self, expression: str, cls: type) -> None:
        self.require(f"type({expression}) is {self.constant(cls)}")

    def require_same(self, expression: str, value: Any) -> bool:
        """That it has `value`'s identity, as a binding takes the word. Whether it is then that very object."""
        kind = type(value)
        if kind in (int, str) or (kind is float and value) or (kind is tuple and {*map(type, value)} <= {int}):
            name = self.let(expression)
            self.require(f"{name} == {self.constant(value)} and type({name}) is {kind.__name__}")
            return True
        if isinstance(value, ModuleType) or (may_keep(value) and kind not in (float, slice, range, bytes, tuple)):
            equal = "==" if kind is torch.device else "is"
            self.require(f"{expression} {equal} {self.constant(value)}")
            return True
        name = self.let(expression)
        kept = f"{name} is {self.constant(value)} or " if may_keep(value) else ""
        self.require(f"{kept}identity({name}) == {identity(value)!r}")
        return bool(kept)


def attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({owner}, {name!r})"
