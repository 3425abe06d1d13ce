"""Walks nested arguments: tuples, lists, dicts, dataclasses, and plain objects and closures that hold tensors."""

from __future__ import annotations

import copy
import dataclasses
import dis
import functools
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from ..compiler.bindings.checklist import may_keep
from ..util.digest import nested_code

VALUES = (type(None), bool, int, float, str, torch.dtype)  # the leaves, tensors apart, that tell calls from each other
_COMMON_LEAVES = frozenset({torch.Tensor, type(None), int})
_UNUSUAL = (
    *("__new__", "__call__", "__del__", "__getattr__", "__getattribute__", "__setattr__"),
    *("__copy__", "__reduce__", "__reduce_ex__", "__getstate__"),
)


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """Everything in `value` that is no container, under names such as `vec.0.shift`."""
    items = None if type(value) in _COMMON_LEAVES else items_of(value)
    if items is None:
        return {name: value}
    return {path: leaf for key, item in items for path, leaf in leaves(item, f"{name}.{key}").items()}


def map_leaves(value: Any, name: str, replace: Callable[[str, Any], Any]) -> Any:
    """`value` with its leaves replaced. Containers in which nothing changes are not copied."""
    items = None if type(value) in _COMMON_LEAVES else items_of(value)
    if items is None:
        return replace(name, value)
    old = dict(items)
    new = {key: map_leaves(item, f"{name}.{key}", replace) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), new.values())
    if isinstance(value, (tuple, list)):
        return type(value)(new.values())
    if type(value) is CellType:
        return CellType(*new.values())
    if type(value) is FunctionType:
        function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, *new.values())
        function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, value.__dict__
        return function
    result = copy.copy(value)
    for key, item in new.items():
        if isinstance(result, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if type(value) in (tuple, list, torch.Size):  # not subclasses, which may be constructed in any way
        return enumerate(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, dict):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if type(value) is FunctionType:  # under the names that Dynamo has for these steps
        return [("__closure__", value.__closure__)] if _closes_over_data(value) else None
    if type(value) is CellType:
        return [("cell_contents", value.cell_contents)]
    cls: type = type(value)
    slots = _slots(cls)
    if slots is None:
        return None
    items = {**{name: getattr(value, name) for name in slots if hasattr(value, name)}, **getattr(value, "__dict__", {})}
    is_holder = any(isinstance(item, torch.Tensor) for item in items.values()) and all(map(_is_data, items.values()))
    return items.items() if is_holder else None


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> tuple[str, ...] | None:
    """None unless its objects are made, read and copied in the usual way."""
    bases = cls.__mro__[:-1]
    if not bases or any(name in vars(base) for base in bases for name in _UNUSUAL):
        return None
    named = (vars(base).get("__slots__", ()) for base in bases)
    return tuple(name for names in named for name in ([names] if isinstance(names, str) else names) if name[:2] != "__")


def _closes_over_data(function: FunctionType) -> bool:
    """Over tensors, and over nothing that it could change."""
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        data = [item for item in held if not (isinstance(item, (type, FunctionType)) and may_keep(item))]
    except ValueError:  # one of its variables is not set yet
        return False
    if not all(type(item) is not list and _is_data(item) for item in data) or outer_variables_set_by(function.__code__):
        return False
    return any(isinstance(leaf, torch.Tensor) for leaf in leaves(data).values())


@functools.lru_cache(maxsize=1024)
def outer_variables_set_by(code: CodeType) -> frozenset[str]:
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    assigned = (step.argval for step in steps if step.opname in ("STORE_DEREF", "DELETE_DEREF"))
    return frozenset(assigned).intersection(code.co_freevars)


def _is_data(value: Any) -> bool:
    items = value if type(value) in (tuple, list, torch.Size) else [value]
    return all(isinstance(item, (torch.Tensor, torch.device, *VALUES)) for item in items)
