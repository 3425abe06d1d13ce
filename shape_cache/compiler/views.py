"""Spares a program the calls that only change a tensor's shape, wherever nothing that reads the tensor would notice.

A linear layer gets its tokens as a matrix, or torch would fold and unfold them. A kernel gets a buffer as it was made.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

ROWWISE = "rowwise_"  # starts the name of an inlined function that takes its first argument row by row
_VIEWS = ("reinterpret_tensor", "strided_view")
_KERNELS = ("cpp_fused", "triton_")
_ANY_SHAPE = ("numel", "reshape")
_ROWS, _ADDRESS, _VALUES, _SHAPE = "rows", "address", "values", "shape"
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def with_fewer_views(call: str) -> str:
    flow = _Flow(ast.parse(call))
    calls = [node for node in flow.parents if isinstance(node, ast.Call)]
    for node in calls:
        if (layout := _layout(node)) and flow.needs(node) - {_ADDRESS, _VALUES} == {_ROWS}:
            sizes, strides = layout
            rows = functools.reduce(lambda left, right: ast.BinOp(left, ast.Mult(), right), sizes.elts[:-1])
            sizes.elts, strides.elts = [rows, sizes.elts[-1]], strides.elts[-2:]
    buffers = {flow.name_of(node) for node in calls if _is_allocation(node)} - {None}
    idle = [node for node in calls if _viewed_from_start(node) in buffers and flow.needs(node) == {_ADDRESS}]
    for node in idle:
        if isinstance(assignment := flow.parents[node], ast.Assign):
            assignment.value = node.args[0]
    return ast.unparse(flow.tree)


class _Flow:
    def __init__(self, tree: ast.AST) -> None:
        self.tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._uses: dict[str, list[ast.Name]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._uses[node.id].append(node)

    def needs(self, value: ast.AST) -> set[str]:
        """What its readers need of a tensor."""
        reader = self.parents[value]
        if isinstance(reader, ast.IfExp):
            return self.needs(reader)
        if name := self.name_of(value):
            return set().union(*map(self.needs, self._uses[name]))
        if isinstance(reader, ast.List) and (name := self.name_of(reader)):
            place = list[Any](reader.elts).index(value)
            return set().union(*(self._needs_of_item(use, place) for use in self._uses[name]))
        if isinstance(reader, ast.Attribute) and reader.attr in _ANY_SHAPE:
            return {_VALUES}
        if isinstance(reader, ast.Call):
            function = ast.unparse(reader.func)
            if function.startswith(ROWWISE) and reader.args[0] is value:
                return {_ROWS} | self.needs(reader)
            if function in _VIEWS or function.startswith(_KERNELS):
                return {_ADDRESS}
        return {_SHAPE}

    def name_of(self, value: ast.AST) -> str | None:
        match self.parents[value]:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return name
        return None

    def _needs_of_item(self, items: ast.Name, place: int) -> set[str]:
        match reader := self.parents[items]:
            case ast.Subscript(slice=ast.Constant(value=index)):
                return self.needs(reader) if index == place else set()
            case ast.Attribute(attr="clear"):
                return set()
        return {_SHAPE}


def _is_allocation(call: ast.Call) -> bool:
    return getattr(call.func, "id", "").startswith("empty_strided")


def _viewed_from_start(call: ast.Call) -> str | None:
    match call:
        case ast.Call(ast.Name(id=function), [ast.Name(id=name), _, _, ast.Constant(value=0)]) if function in _VIEWS:
            return name
    return None


def _layout(call: ast.Call) -> tuple[ast.Tuple, ast.Tuple] | None:
    """The sizes and strides, if it makes a contiguous tensor of three dimensions or more."""
    is_view = getattr(call.func, "id", "") in _VIEWS
    match call.args[1:3] if is_view else call.args[:2] if _is_allocation(call) else None:
        case [ast.Tuple(elts=[_, _, _, *_]) as sizes, ast.Tuple() as strides]:
            expected = 1
            for size, stride in zip(sizes.elts[::-1], strides.elts[::-1], strict=True):
                if _value(stride) != expected:
                    return None
                expected *= _value(size)
            return sizes, strides
    return None


def _value(size: ast.expr) -> int:
    """With a number of 64 random bits for each unknown, so that two values are equal only if their polynomials are."""
    match size:
        case ast.Constant(value=int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](_value(left), _value(right))
    return hash(ast.dump(size))
