"""Reads values off a frame by stored steps, and holds them to stored tests.

It runs before every block call that has no shortcut, on some hundreds of values. So steps of one kind and depth are
taken in one `map`, and a value is named only when it is not the very object that passed last time.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

from ..devices import portable
from ..identity import find_module, identity
from .outline import class_of

ROOTS = ("block", "args", "kwargs")  # the first slots; each step fills one more
_UNSEEN = object()

Read = Sequence[Any]  # the slot that it reads, its kind, and its argument
Check = Sequence[Any]  # the same, and what is expected
STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "module": lambda _, name: find_module(name),
    "attribute": getattr,
    "item": operator.getitem,
    "entry": type(vars(object)).get,  # of a class's dictionary
    "call": lambda value, name: getattr(value, name)(),
    "type": lambda value, _: type(value),
    "keys": lambda value, _: list(dict.keys(value)),
    "values": lambda value, _: list(dict.values(value)),
}
TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "is": lambda value, _: identity(value),
    "type": lambda value, _: identity(class_of(value)),
    "length": lambda value, _: len(value),
    "keys": lambda value, _: identity(list(value)),
    "contains": operator.contains,
    "has": hasattr,
    "argument": lambda value, _: f"{value.dtype} {portable(value.device)} {len(value.shape)}",
    "tensor": lambda value, _: (
        f"{class_of(value).__name__} {value.dtype} {portable(value.device)} {tuple(value.shape)} {value.stride()}"
    ),
}


def picker(slots: Sequence[int]) -> Callable[[list[Any]], Iterable[Any]]:
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda values: [values[slot] for slot in slots]


class Checklist:
    def __init__(self, steps: Sequence[Read], checks: Sequence[Check]) -> None:
        depths = [0] * len(ROOTS)
        for slot, _, _ in steps:
            depths.append(depths[slot] + 1)
        rank = {len(ROOTS) + index: (depths[len(ROOTS) + index], step[1]) for index, step in enumerate(steps)}
        order = sorted(rank, key=rank.__getitem__)
        self.places = {slot: place for place, slot in enumerate((*range(len(ROOTS)), *order))}  # in what `read` gives
        self._steps = []
        for (_, kind), slots in itertools.groupby(order, rank.__getitem__):
            group = [steps[slot - len(ROOTS)] for slot in slots]
            self._steps.append((STEPS[kind], self._picker(group), [step[2] for step in group]))
        kinds = {kind: [check for check in checks if check[1] == kind] for kind in TESTS}
        self._groups = [_Group(kind, self._picker(group), group) for kind, group in kinds.items() if group]

    def read(self, values: list[Any]) -> list[Any] | None:
        """Adds all values to the roots. None unless they pass."""
        try:
            for step, pick, arguments in self._steps:
                values += map(step, pick(values), arguments)
            for group in self._groups:
                if not group.passes(values):
                    return None
        except Exception:  # something that the trace read is gone, or of another kind
            return None
        return values

    def _picker(self, group: Sequence[Read]) -> Callable[[list[Any]], Iterable[Any]]:
        return picker([self.places[item[0]] for item in group])


class _Group:
    """The checks of one kind."""

    def __init__(self, kind: str, pick: Callable[[list[Any]], Iterable[Any]], checks: Sequence[Check]) -> None:
        self._kind, self._pick = kind, pick
        self._arguments, self._expected = [check[2] for check in checks], [check[3] for check in checks]
        self._passed = [_UNSEEN] * len(checks)

    def passes(self, values: list[Any]) -> bool:
        found = list(self._pick(values))
        if self._kind == "length":
            return list(map(len, found)) == self._expected
        test = TESTS[self._kind]
        if self._kind not in ("is", "type"):
            return list(map(test, found, self._arguments)) == self._expected
        telling = found if self._kind == "is" else list(map(type, found))
        for index in itertools.compress(itertools.count(), map(operator.is_not, telling, self._passed)):
            if test(found[index], None) != self._expected[index]:
                return False
            if may_keep(telling[index]) and class_of(found[index]) is type(found[index]):
                self._passed[index] = telling[index]
        return True


def may_keep(value: Any) -> bool:
    """Not what can change, nor what may hold a model."""
    if type(value) is tuple:
        return all(map(may_keep, value))
    if type(value) is FunctionType:
        return all(isinstance(cell.cell_contents, (type, FunctionType)) for cell in value.__closure__ or ())
    return type(value) not in (list, set) and not hasattr(type(value), "__func__")
