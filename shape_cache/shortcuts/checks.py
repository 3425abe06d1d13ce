"""A shortcut's lines for a binding's steps and checks.

A binding reads a frame, which holds copies: a twin of the block, aliases of tensors, rebuilt options. Each step is
taken on the frame and on the live call side by side. Where both lead to one object, the check stays as it is. Where the
frame has a copy, the live original has to answer the check as it does now, since the copy is made from nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..blocks.architecture import parts
from ..blocks.call import Call
from ..blocks.dense import own_weight
from ..compiler.bindings.binding import Binding
from ..compiler.bindings.checklist import STEPS, TESTS, may_keep
from ..compiler.identity import PLAIN, Unnameable, module_name
from ..compiler.modules import is_class_method
from ..compiler.watch import TABLES
from .arguments import ArgumentLines
from .code import Code, attribute

_EXPRESSIONS = {
    "item": "{}[{!r}]",
    "entry": "{}.get({!r})",
    "type": "type({})",
    "keys": "list(dict.keys({}))",
    "values": "list(dict.values({}))",
}
_LAYER_SIZES = {"__dict__", "in_features", "out_features", "in_channels", "out_channels", "kernel_size"}
# These do nothing with no gradient and no forward hook, and a shortcut has a line of its own for the last.
_OTHER_HOOKS = ("_backward", "_with_kwargs", "_always_called", "_global")


@dataclass
class _Slot:
    framed: Any
    live: Any
    expression: str | None  # None: the frame's own invention, with no live original
    is_constant: bool = False  # whether `expression` is known to be this very object
    module: _Slot | None = None  # the one whose `__dict__` this is
    is_watched: bool = False  # whether it stays this object while a `Watch` holds
    is_table: bool = False  # and whether its entries do

    @property
    def is_copy(self) -> bool:
        return self.framed is not self.live


class Checks:
    def __init__(self, code: Code, call: Call, binding: Binding, arguments: ArgumentLines) -> None:
        self._parts = {id(part) for path, part in parts(call.block, call.host.layers) if path}
        self._code, self._call, self._arguments = code, call, arguments
        self._checks: dict[int, list[tuple[str, Any]]] = {}
        for slot, kind, argument, _ in binding.data["checks"]:
            self._checks.setdefault(slot, []).append((kind, argument))
        self._weights: dict[int, str] = {}  # by the id of a tensor that is no argument
        frame = call.shared_frame
        self._slots: list[_Slot] = []
        self._add(_Slot(frame.block, call.block, "block"))
        self._add(_Slot(frame.args, call.args, "args"))
        self._add(_Slot(frame.kwargs, call.given_kwargs, "kwargs"))
        for source, kind, argument in binding.data["steps"]:
            parent = self._slots[source]
            is_root = source == 0 and (kind, argument) == ("attribute", "_modules")
            code.is_watched = is_watched = is_root or self._is_watched(parent, kind, argument)
            slot = self._step(parent, kind, argument)
            slot.is_watched, slot.is_table = is_watched, is_watched and kind == "attribute" and argument in TABLES
            self._add(slot)
        code.is_watched = False
        for one, other in ((self._slots[a], self._slots[b]) for a, b in binding.data["same"]):
            if one.expression and other.expression and one.expression != other.expression:
                pair = sorted((one, other), key=lambda slot: slot.is_constant)
                code.require(f"{pair[0].expression} is {'' if one.live is other.live else 'not '}{pair[1].expression}")
        if len(self._weights) > 1:
            code.require(f"len({{{', '.join(self._weights.values())}}}) == {len(self._weights)}")

    def expression(self, slot: int) -> str:
        if (expression := self._slots[slot].expression) is None:
            raise Unnameable("an input of the graph has no live original")
        return expression

    def _is_watched(self, parent: _Slot, kind: str, argument: Any) -> bool:
        if not parent.is_watched or kind == "type":
            return parent.is_watched
        if id(parent.live) not in self._parts:
            return parent.is_table and kind in ("item", "keys", "values")
        is_own = argument == "__dict__" or _table_of(parent.live, argument) is not None
        # A layer's own attributes are not watched where paging writes to them. Its operation checks the sizes.
        is_called = _is_stand_in(parent) and not self._call.host.layers.state_of(parent.live)
        return kind == "attribute" and is_own and (not is_called or argument in _LAYER_SIZES)

    def _add(self, slot: _Slot) -> None:
        checks = self._checks.get(len(self._slots), [])
        self._slots.append(slot)
        if slot.expression is None:
            return
        if isinstance(slot.framed, Tensor):
            self._code.is_watched = False  # its data can be swapped, and it must not be held
            return self._check_tensor(slot, slot.expression, [kind for kind, _ in checks])
        for kind, argument in sorted(checks, key=lambda check: check[0] != "is"):
            is_whole = slot.is_table or kind == "type" or (kind == "is" and may_keep(slot.live)) or _is_fixed(slot.live)
            self._code.is_watched = slot.is_watched and is_whole
            self._check(slot, slot.expression, kind, argument)

    def _step(self, parent: _Slot, kind: str, argument: Any) -> _Slot:
        code, framed = self._code, STEPS[kind](parent.framed, argument)
        if kind == "module" or (kind == "type" and (parent.expression is None or _is_stand_in(parent))):
            return _Slot(framed, framed, code.constant(framed), is_constant=True)
        if parent.expression is None:
            return _Slot(framed, None, None)
        if parent.is_constant and _is_settled(parent.live, kind, argument):
            return _Slot(framed, framed, code.constant(framed), is_constant=True)
        if kind == "type":
            code.require_type(parent.expression, framed)
            return _Slot(framed, framed, code.constant(framed), is_constant=True)
        if kind == "attribute" and "hooks" in argument and any(word in argument for word in _OTHER_HOOKS):
            return _Slot(framed, None, None)
        if isinstance(parent.framed, Tensor) and kind == "call":
            if argument != "size":
                raise Unnameable(f"a tensor's {argument}")
            return _Slot(framed, framed, code.let(f"{self._original(parent)}.shape"))
        if not parent.is_copy:
            return _Slot(framed, framed, self._read(parent.expression, parent.live, kind, argument))
        return self._step_on_original(parent, parent.expression, kind, argument, framed)

    def _step_on_original(self, parent: _Slot, owner: str, kind: str, argument: Any, framed: Any) -> _Slot:
        code, host, original = self._code, self._call.host, parent.live
        if _is_stand_in(parent) and (described := host.layers.described(original)) is not original:
            code.is_watched = False
            owner, original = code.let(f"{code.constant(host.layers.described)}({owner})"), described
            code.require_type(owner, type(described))
        if kind in ("keys", "values"):
            code.require(f"list({owner}) == {code.constant(list(original))}")
            if kind == "keys":
                return _Slot(framed, None, None)
            if list(original) != list(parent.framed):
                raise Unnameable("an entry by its place")
        if original is self._call.given_kwargs and argument == host.options.argument:
            return _Slot(framed, self._call.options, self._arguments.options)
        try:
            live = STEPS[kind](original, argument)
        except (AttributeError, LookupError):
            return _Slot(framed, None, None)
        expression = self._read(owner, original, kind, argument)
        if framed is live:
            return _Slot(framed, live, expression)
        if isinstance(framed, Tensor) and isinstance(live, Tensor):
            return _Slot(framed, live, expression)
        if _is_copy_of(framed, live):
            return _Slot(framed, live, code.let(expression), module=parent if argument == "__dict__" else None)
        if not isinstance(original, dict):  # a host replaces its options' entries whatever they are
            code.require(f"{expression} is {'' if live is None else 'not '}None")
        return _Slot(framed, None, None)

    def _read(self, owner: str, value: Any, kind: str, argument: Any) -> str:
        let = self._code.let
        if kind == "call":
            return f"{attribute(let(owner), argument)}()"
        if kind != "attribute":
            return _EXPRESSIONS[kind].format(let(owner), argument)
        if (owner, argument) == ("block", "_modules"):
            return "modules"
        if isinstance(value, nn.Module):  # whose attributes are slow to get
            if argument == "__dict__":
                return let(f"{let(owner)}.__dict__")
            if (table := _table_of(value, argument)) is not None:
                return f"{let(f'{let(owner)}.__dict__')}{table}[{argument!r}]"
        return attribute(let(owner), argument)

    def _check(self, slot: _Slot, expression: str, kind: str, argument: Any) -> None:
        code, live = self._code, slot.live
        if slot.is_constant and (kind in ("is", "type") or _is_fixed(live)):
            return
        if kind == "is":
            if code.require_same(expression, live) and not slot.is_copy:
                slot.expression, slot.is_constant = code.constant(live), True
        elif kind == "type":
            code.require_type(code.let(expression), type(live))
        elif kind == "length":
            code.require(f"len({expression}) == {len(live)}" if len(live) else f"not {expression}")
        elif kind == "contains":
            self._check_contains(slot, code.let(expression), argument)
        elif kind == "keys" and all(type(key) is str for key in live):
            code.require(f"list({code.let(expression)}) == {code.constant(list(live))}")
        else:
            test = code.constant(TESTS[kind])
            code.require(f"{test}({expression}, {argument!r}) == {TESTS[kind](live, argument)!r}")

    def _check_contains(self, slot: _Slot, table: str, name: Any) -> None:
        code, module = self._code, slot.module
        if module and name == "forward":
            if module.live is self._call.block or _is_stand_in(module):
                return  # the block's is given to the shortcut, and a layer's is its operation's concern
            if not is_class_method(module.live, name, module.live.forward):
                raise Unnameable("a forward on an instance")
            is_own = f"{code.constant(is_class_method)}({module.expression}, 'forward', {table}['forward'])"
            code.require(f"'forward' not in {table} or {is_own}")
        else:
            code.require(f"{name!r} {'in' if name in slot.live else 'not in'} {table}")

    def _check_tensor(self, slot: _Slot, expression: str, kinds: list[str]) -> None:
        code, live, framed = self._code, slot.live, slot.framed
        if id(live) in self._arguments.inputs and slot.is_copy and "tensor" not in kinds:
            slot.expression = self._arguments.inputs[id(live)]
            return
        if "argument" in kinds:
            raise Unnameable("an argument that is no leaf")
        variable = code.let(expression)
        code.require_type(variable, type(live))
        if "tensor" not in kinds:
            return
        first = self._weights.setdefault(id(live), f"id({variable})")
        if first != f"id({variable})":
            code.require(f"id({variable}) == {first}")

        def is_like(name: str) -> str:
            facts = (("dtype", "is"), ("device", "=="), ("shape", "=="))
            same = [f"{name}.{fact} {equal} {code.constant(getattr(framed, fact))}" for fact, equal in facts]
            layout = f"{name}.is_contiguous()" if slot.is_copy else f"{name}.stride() == {framed.stride()}"
            return " and ".join([*same, layout])

        if slot.is_copy:
            place = ", ".join(map(code.constant, (self._call.device, self._call.twin.dtype)))
            ready = code.let(f"{variable} if {is_like(variable)} else {code.constant(own_weight)}({variable}, {place})")
            code.require(f"{ready} is {variable} or type({ready}) is {code.constant(Tensor)} and {is_like(ready)}")
            variable = ready
        else:
            code.require(is_like(variable))
        slot.expression = variable

    def _original(self, slot: _Slot) -> str:
        """The caller's tensor, whose shape has been read already."""
        tensors = self._call.tensors
        given = (variable for name, variable in self._arguments.given.items() if tensors[name] is slot.live)
        return next(given, str(slot.expression))


def _table_of(module: nn.Module, name: str) -> str | None:
    """The way from its `__dict__` to the table that has this attribute."""
    if hasattr(type(module), name):
        return None
    return "" if name in vars(module) else "['_parameters']" if name in module._parameters else None


def _is_stand_in(slot: _Slot) -> bool:
    return isinstance(slot.framed, nn.Module) and type(slot.framed) is not type(slot.live)


def _is_copy_of(framed: Any, live: Any) -> bool:
    if any(isinstance(framed, kind) and isinstance(live, kind) for kind in (nn.Module, dict)):
        return True
    if type(framed) is type(live) is FunctionType:
        return framed.__code__ is live.__code__
    return type(framed) is type(live) and type(live) not in PLAIN and (type(live) is MethodType or not callable(live))


def _is_fixed(value: Any) -> bool:
    return type(value) in PLAIN or type(value) is tuple


def _is_settled(owner: Any, kind: str, argument: Any) -> bool:
    """Whether a step from a known object always leads to the same one. This pack does not patch itself."""
    if type(owner) is tuple or (kind == "attribute" and argument == "__mro__"):
        return True
    return (isinstance(owner, (type, ModuleType)) and argument == "__dict__") or _is_ours(owner)


def _is_ours(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(home, str) and module_name(home).startswith(".")
