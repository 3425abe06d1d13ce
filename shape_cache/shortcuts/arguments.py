"""A shortcut's lines for the block's arguments: their structure, and the form in which tensors enter the graph."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..blocks.call import Call
from ..blocks.dense import dense, is_too_broadcast, overlap
from ..blocks.leaves import VALUES, items_of
from .code import Code, attribute


class ArgumentLines:
    def __init__(self, code: Code, call: Call, overwritten: Collection[str]) -> None:
        self._code = code
        self.key: list[str] = []  # what may differ between calls: shapes and plain values
        self.given: dict[str, str] = {}  # by leaf name, the variable of the caller's tensor
        self.options = (
            code.constant(call.options) if call.host.options.argument not in (*call.names, *call.given_kwargs) else ""
        )
        code.require(f"len(args) == {len(call.args)} and len(kwargs) == {len(call.given_kwargs)}")
        named = [(name, f"args[{index}]", call.args[index]) for index, name in enumerate(call.names)]
        for name, expression, value in (*named, *((n, f"kwargs[{n!r}]", v) for n, v in call.given_kwargs.items())):
            if name == call.host.options.argument:
                self.options = code.let(expression)
                code.require_type(self.options, type(value))
            else:
                self._walk(name, code.let(expression), value)
        # By the id of the call's tensor, the variable of what the graph gets.
        self.inputs: dict[int, str] = {}
        written = {id(call.tensors[name]): self.given[name] for name in overwritten}
        firsts: dict[int, str] = {}
        for name, variable in self.given.items():
            first = firsts.setdefault(id(call.tensors[name]), variable)
            if first != variable:
                code.require(f"{variable} is {first}")
        for identity, variable in firsts.items():
            others = [other for other in firsts.values() if other < variable]
            if others:
                code.require(" and ".join(f"{variable} is not {other}" for other in others))
            self.inputs[identity] = self._input(variable, [other for other in written.values() if other != variable])
        for variable in written.values():
            code.require(f"{self.inputs[next(i for i, v in firsts.items() if v == variable)]} is {variable}")

    def _walk(self, name: str, variable: str, value: Any) -> None:
        code = self._code
        if value is None:
            return code.require(f"{variable} is None")
        code.require_type(variable, type(value))
        if isinstance(value, Tensor):
            code.require(f"{variable}.dtype is {code.constant(value.dtype)}")
            code.require(f"{variable}.device == {code.constant(value.device)}")
            self.given[name] = variable
            self.key.append(code.let(f"{variable}.shape"))
        elif isinstance(value, VALUES):
            self.key.append(variable)
        elif (items := items_of(value)) is not None:
            is_sequence = isinstance(value, (tuple, list))
            if is_sequence or isinstance(value, dict):
                code.require(f"len({variable}) == {len(value)}")
            for index, (key, item) in enumerate(items):
                if is_sequence or isinstance(value, dict):
                    expression = f"{variable}[{index if is_sequence else code.constant(key)}]"
                else:
                    expression = attribute(variable, key)
                self._walk(f"{name}.{key}", code.let(expression), item)

    def _input(self, variable: str, written: list[str]) -> str:
        code = self._code
        copy = f"{code.constant(_copy)}({', '.join([variable, *written])})"
        is_plain = f"{variable}.is_contiguous() and not ({variable}.is_conj() or {variable}.is_neg())"
        input = code.let(f"{variable} if {is_plain} else {copy}")
        start, length = (code.let(f"{input}.data_ptr()"), code.let(f"{input}.nbytes")) if written else ("", "")
        for other in written:
            other_start, other_length = code.let(f"{other}.data_ptr()"), code.let(f"{other}.nbytes")
            code.require(f"{start} >= {other_start} + {other_length} or {other_start} >= {start} + {length}")
        return input


def _copy(tensor: Tensor, *written: Tensor) -> Tensor:
    if is_too_broadcast(tensor) or any(overlap(tensor, other) for other in written):
        raise ValueError("this is for the long way to refuse")
    return dense(tensor)
