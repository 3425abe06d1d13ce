"""Gets inside a replaced `forward` that only wraps the block's own, as block swap's does. The block then stays whole.

The wrapper is not changed. A copy of it is called, which holds another function in the place of that `forward`.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..compiler.modules import is_class_method, is_dynamos
from .leaves import outer_variables_set_by

Route = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_DEPTH = 8  # of wrappers around wrappers
_replacing: weakref.WeakSet[object] = weakref.WeakSet()  # wrappers that have done without the `forward` they hold


def is_wrapper(block: nn.Module, forward: Any) -> bool:
    return not is_class_method(block, "forward", forward) and _rewired(forward, block, print) is not forward


def call_inside(route: Route, block: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `route` where `forward` calls the block's own. If it is no such wrapper, `route` gets all of it."""
    function, calls, is_over = type(block).forward, 0, False
    own = function.__get__(block)

    @functools.wraps(function)  # a wrapper may read its name and its signature
    def inner(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        if self is not block or is_over or torch.compiler.is_dynamo_compiling():
            return function(self, *args, **kwargs)
        calls += 1
        return route(block, own, args, kwargs)

    copy = _rewired(forward, block, inner)
    if copy is forward or (author := _author(forward)) in _replacing:
        return route(block, forward, args, kwargs)
    try:
        result = copy(*args, **kwargs)
    finally:
        is_over = True
        if getattr(vars(block).get("forward"), "__func__", None) is inner:  # the wrapper has taken itself off
            vars(block)["forward"] = own
    if not calls:
        _replacing.add(author)
    return result


def _rewired(value: Any, block: nn.Module, inner: Callable[..., Any], depth: int = _DEPTH) -> Any:
    """`value` itself if it does not lead to the block's own `forward`."""
    if is_class_method(block, "forward", value):
        return MethodType(inner, block)
    if value is type(block).forward:
        return inner
    if not depth or type(value) not in (FunctionType, MethodType, functools.partial) or is_dynamos(value):
        return value
    changed = False

    def rewired(held: Any) -> Any:
        nonlocal changed
        new = _rewired(held, block, inner, depth - 1)
        changed |= new is not held
        return new

    def rewired_cell(cell: CellType) -> CellType:
        """The others stay shared, so that the copy keeps its state where the wrapper does."""
        try:
            held = cell.cell_contents
        except ValueError:  # it is not set yet
            return cell
        return cell if (new := rewired(held)) is held else CellType(new)

    copy: Any
    if type(value) is MethodType:
        copy = MethodType(rewired(value.__func__), value.__self__)
    elif type(value) is functools.partial:
        keywords = {name: rewired(held) for name, held in value.keywords.items()}
        copy = functools.partial(rewired(value.func), *map(rewired, value.args), **keywords)
    elif _rebinds_a_function(value):
        return value
    else:
        defaults, cells = (*map(rewired, value.__defaults__ or ()),), (*map(rewired_cell, value.__closure__ or ()),)
        copy = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        copy.__kwdefaults__ = {name: rewired(held) for name, held in (value.__kwdefaults__ or {}).items()}
        copy.__dict__ = value.__dict__
    return copy if changed else value


def _rebinds_a_function(function: FunctionType) -> bool:
    """What it assigned to a cell of the copy's would be lost."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with contextlib.suppress(ValueError):
        return any(callable(cells[name].cell_contents) for name in outer_variables_set_by(function.__code__))
    return True


def _author(forward: Any) -> object:
    """Equal for the wrappers that one node puts on all blocks."""
    while type(forward) is functools.partial:
        forward = forward.func
    return getattr(forward, "__code__", type(forward))
