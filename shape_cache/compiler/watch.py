"""Tells in a few calls that nothing in a block, or in the code that it reads, has been set, added or removed.

It rests on the version that Python, or from 3.12 on Dynamo, keeps of a dictionary, and raises with each change.
So the sum of several versions stays only while they all do.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import torch
from torch import nn

TABLES = ("__dict__", "_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
_guards: Any = torch._C._dynamo.guards
_version: Callable[[dict[Any, Any]], int] = _guards.dict_version
_code, _item = operator.attrgetter("__code__"), operator.getitem
# Its `check()` tells whether grad mode, autocast, precision, threads and so on are still as when it was made.
TorchState: Callable[[], Any] = torch._C._dynamo.guards.GlobalStateGuard
MODE_STACKS = torch._C._len_torch_function_stack, torch._C._len_torch_dispatch_stack  # each gives its length


class Shared:
    """What the watches of like blocks have in common. That is quicker to set up, and stays in the processor's cache."""

    def __init__(self) -> None:
        self._known: list[tuple[int, Any]] = []
        self._classes: dict[Hashable, list[Any]] = {}
        self._lists: dict[Hashable, list[Any]] = {}

    def list_of(self, items: Iterable[Hashable]) -> list[Any]:
        key = tuple(items)
        return self._lists.setdefault(key, list(key))

    def of_classes(self, classes: Iterable[type]) -> list[Any]:
        """A layer's flags and lists may be its class's."""
        tables = {id(table): table for cls in dict.fromkeys(classes) for table in _tables(cls)}
        key = *tables, *map(_version, tables.values())
        if key not in self._classes:
            self._classes[key] = [*tables.values(), *_containers(tables.values())]
        return self._classes[key]

    def guard(self, weights: list[Any]) -> Any:
        for count, guard in self._known:
            if count == len(weights) and guard.check(*weights):
                return guard
        sizes, strides = [list(weight.shape) for weight in weights], [list(weight.stride()) for weight in weights]
        guard = _guards.TensorGuards(*weights, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        self._known.append((len(weights), guard))
        return guard


class Watch:
    """It holds the modules, but no weight that they have let go of."""

    __slots__ = (
        *("_empty", "_guard", "_keys", "_lengths", "_lists", "_modules", "_owners", "_tables", "_types", "_versions"),
        "_touched",
    )

    def __init__(
        self,
        root: nn.Module,
        parts: Sequence[nn.Module],
        layers: Sequence[nn.Module],
        places: Iterable[tuple[dict[str, Any], str]],
        paged: set[int],
        shared: Shared,
    ) -> None:
        """The classes of `layers` are watched too, and the tensors at `places`.

        Of the parts whose ids are in `paged`, only the class is.
        """
        steady, leaves = [part for part in parts if id(part) not in paged], set(map(id, layers))
        tables: list[Any] = [root._modules, *shared.of_classes(map(type, layers))]
        for part in steady:
            tables += [vars(part), part._forward_hooks, part._forward_pre_hooks, part._parameters]
            tables += [] if id(part) in leaves else [part._modules]
        watched = {id(item): item for item in (*tables, *_containers(map(vars, steady)))}.values()
        self._empty = [item for item in watched if not item]  # most are, and that is the quickest to ask
        self._tables = [item for item in watched if item and type(item) is not list]
        self._lists = [item for item in watched if item and type(item) is list]
        self._modules = parts
        distinct = {id(table[name]): (table, name) for table, name in places}.values()
        self._owners, self._keys = [table for table, _ in distinct], [name for _, name in distinct]
        self._look(shared)

    def join(self, others: Sequence[Watch], shared: Shared) -> None:
        """From now on it also watches what these do, which must hold."""
        watches = self, *others
        for name in ("_empty", "_tables", "_lists"):
            setattr(self, name, list({id(item): item for watch in watches for item in getattr(watch, name)}.values()))
        for name in ("_modules", "_owners", "_keys"):
            setattr(self, name, [item for watch in watches for item in getattr(watch, name)])
        self._look(shared)

    def _look(self, shared: Shared) -> None:
        self._versions, self._lengths = sum(map(_version, self._tables)), list(map(len, self._lists))
        self._types, self._keys = shared.list_of(map(type, self._modules)), shared.list_of(self._keys)
        self._guard = shared.guard(list(map(_item, self._owners, self._keys))).check
        self._touched = [*self._empty, *self._tables, *self._modules]

    def holds(self) -> bool:
        self._touched.copy()  # a tight loop, so the processor fetches them side by side, and not one after another
        return (
            not any(self._empty)
            and sum(map(_version, self._tables)) == self._versions
            and [*map(type, self._modules)] == self._types
            and (not self._lists or [*map(len, self._lists)] == self._lengths)
            and self._guard(*map(_item, self._owners, self._keys))  # `data` can be set unseen
        )


class CodeWatch:
    """Keeps the answer of `check`, which reads only entries of its `owners` that `can_watch` allows."""

    __slots__ = ("_check", "_codes", "_functions", "_tables", "_versions")

    def __init__(self, check: Callable[[], Any], owners: Iterable[Any]) -> None:
        owners, self._check = list(owners), check
        self._functions = [owner for owner in owners if type(owner) is FunctionType]
        self._tables = list({id(table): table for owner in owners for table in _tables(owner)}.values())
        self._versions: int | None = None
        self._codes: list[Any] = []

    def __call__(self) -> bool:
        versions, codes = sum(map(_version, self._tables)), [*map(_code, self._functions)]
        if versions != self._versions or codes != self._codes:
            if not self._check():
                return False
            self._versions, self._codes = versions, codes
        return True


def can_watch(owner: Any, attribute: str | None) -> bool:
    """Whether a `CodeWatch` sees a change of this attribute, or with None of an item."""
    if attribute is None:
        return type(owner) in (dict, MappingProxyType)
    if type(owner) is FunctionType:
        return attribute == "__code__"
    return any(attribute in table for table in _tables(owner)) and isinstance(owner, (type, ModuleType))


def _tables(owner: Any) -> list[dict[str, Any]]:
    """A class's own dictionary is behind a proxy."""
    if isinstance(owner, type):
        return [table for base in owner.__mro__[:-1] for table in _tables(vars(base))]
    if type(owner) is MappingProxyType:
        return gc.get_referents(owner)
    return [vars(owner)] if isinstance(owner, ModuleType) else [owner] if type(owner) is dict else []


def _containers(tables: Iterable[dict[str, Any]]) -> Iterable[Any]:
    return (
        value for table in tables for name, value in table.items() if type(value) in (list, dict) and name[0] != "_"
    )
