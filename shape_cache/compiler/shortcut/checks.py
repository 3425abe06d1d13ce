"""A shortcut's lines for a binding's steps and checks.

A binding reads a frame, which holds copies: a twin of the block, aliases of tensors, rebuilt options. Each step is
taken on the frame and on the live call side by side. Where both lead to one object, the check stays as it is. Where the
frame has a copy, the live original has to answer the check as it does now, since the copy is made from nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...layout import own_weight
from ..binding import Binding
from ..checklist import STEPS, TESTS
from ..identity import PLAIN, Unnameable, module_name
from ..modules import is_class_method
from .arguments import Arguments
from .code import Code, attribute

if TYPE_CHECKING:
    from ...call import Call

_EXPRESSIONS = {
    "item": "{}[{!r}]",
    "entry": "{}.get({!r})",
    "type": "type({})",
    "keys": "list(dict.keys({}))",
    "values": "list(dict.values({}))",
}
_IDLE_HOOKS = ("_backward", "_with_kwargs", "_always_called")  # with no gradient, or with no forward hook


@dataclass
class _Slot:
    framed: Any
    live: Any
    expression: str | None  # None: the frame's own invention, with no live original
    is_constant: bool = False  # whether `expression` is known to be this very object
    module: _Slot | None = None  # the one whose `__dict__` this is

    @property
    def is_copy(self) -> bool:
        return self.framed is not self.live


class Checks:
    def __init__(self, code: Code, call: Call, binding: Binding, arguments: Arguments) -> None:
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
            self._add(self._step(self._slots[source], kind, argument))
        for one, other in ((self._slots[a], self._slots[b]) for a, b in binding.data["same"]):
            if one.expression and other.expression and one.expression != other.expression:
                code.require(f"({one.expression} is {other.expression}) is {one.live is other.live}")
        if len(self._weights) > 1:
            code.require(f"len({{{', '.join(self._weights.values())}}}) == {len(self._weights)}")

    def expression(self, slot: int) -> str:
        if (expression := self._slots[slot].expression) is None:
            raise Unnameable("an input of the graph has no live original")
        return expression

    def _add(self, slot: _Slot) -> None:
        checks = self._checks.get(len(self._slots), [])
        self._slots.append(slot)
        if slot.expression is None:
            return
        if isinstance(slot.framed, Tensor):
            return self._check_tensor(slot, slot.expression, [kind for kind, _ in checks])
        for kind, argument in sorted(checks, key=lambda check: check[0] != "is"):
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
        if kind == "attribute" and "hooks" in argument and any(word in argument for word in _IDLE_HOOKS):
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
        if _is_stand_in(parent) and (described := host.described(original)) is not original:
            owner, original = code.let(f"{code.constant(host.described)}({owner})"), described
            code.require_type(owner, type(described))
        if kind in ("keys", "values"):
            code.require(f"list({owner}) == {code.constant(list(original))}")
            if kind == "keys":
                return _Slot(framed, None, None)
            if list(original) != list(parent.framed):
                raise Unnameable("an entry by its place")
        if original is self._call.given_kwargs and argument == host.options_argument:
            return _Slot(framed, self._call.options, self._arguments.options)
        try:
            live = STEPS[kind](original, argument)
        except (AttributeError, LookupError):
            return _Slot(framed, None, None)
        expression = self._read(owner, original, kind, argument)
        if framed is live:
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
        if isinstance(value, nn.Module):  # whose attributes are slow to get
            state = let(f"{let(owner)}.__dict__")
            if argument == "__dict__":
                return state
            if argument in vars(value) and not hasattr(type(value), argument):
                return f"{state}[{argument!r}]"
            if argument in value._parameters and argument not in vars(value) and not hasattr(type(value), argument):
                return f"{state}['_parameters'][{argument!r}]"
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


def _is_stand_in(slot: _Slot) -> bool:
    return isinstance(slot.framed, nn.Module) and type(slot.framed) is not type(slot.live)


def _is_copy_of(framed: Any, live: Any) -> bool:
    if any(isinstance(framed, kind) and isinstance(live, kind) for kind in (nn.Module, Tensor, dict)):
        return True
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
