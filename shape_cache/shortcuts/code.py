"""The lines of three functions that return None at the first thing which is not as expected.

Two of them look only at what can be watched, so that their answers can be kept: one at classes and Python modules, and
one at the block from its `modules` down. The third runs in each call.
"""

from __future__ import annotations

import keyword
import re
from types import ModuleType
from typing import Any

import torch

from ..compiler.bindings.checklist import may_keep
from ..compiler.identity import identity
from ..compiler.watch import can_watch

CODE, PARTS, CALL = "code", "parts", "call"
# One entry of a class, a Python module or a dictionary, or a function's code, against a constant.
_ENTRY = re.compile(r"(c\d+)(?:\.(\w+)|\['\w+'\]|\.get\('\w+'\)) is (?:c\d+|None|True|False)")
_VARIABLE = re.compile(r"(?<![\w.'\"])(v\d+|modules|block|forward|args|kwargs)(?![\w'\"])")


class Code:
    def __init__(self) -> None:
        self.lines: dict[str, str] = {}  # in order, and each once, with the function that it is for
        self.is_watched = False  # whether a `Watch` covers all that the next lines read from their variables
        self.owners: dict[str, Any] = {}  # what the lines about code read
        self._watched = {"modules"}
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
            variable = self._variables[expression] = f"v{len(self._variables)}"
            self.lines[f"{variable} = {expression}"] = place = PARTS if self._place(expression) == PARTS else CALL
            self._watched.update([variable] * (place == PARTS))
        return self._variables[expression]

    def require(self, condition: str) -> None:
        self.lines.setdefault(f"if not ({condition}): return None", self._place(condition))

    def kept_variables(self, text: str) -> list[str]:
        """Those from the block's parts that this text needs."""
        return sorted(self._watched.intersection(_VARIABLE.findall(text)))

    def _place(self, expression: str) -> str:
        if (entry := _ENTRY.fullmatch(expression)) and can_watch(self.constants[entry[1]], entry[2]):
            self.owners[entry[1]] = self.constants[entry[1]]
            return CODE
        used = set(_VARIABLE.findall(expression))
        return PARTS if self.is_watched and used and used <= self._watched else CALL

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
