"""Spares a program the calls that compute nothing, wherever nothing that reads their tensor would notice.

A linear layer gets its tokens as a matrix, or torch would fold and unfold them. A kernel gets a buffer as it was made,
and a norm gets the last one's buffers for its statistics. The inputs are not checked again.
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
    for node in filter(_is_input_check, calls):
        flow.replace(flow.parents[node], _as_matrix(flow, node))
    for node in calls:
        if not _is_input_check(node) and (layout := _layout(node)) and _is_read_by_rows(flow.needs(node)):
            _fold(*layout)
    buffers = {flow.name_of(node) for node in calls if _is_allocation(node)} - {None}
    idle = [node for node in calls if _viewed_from_start(node) in buffers and flow.needs(node) == {_ADDRESS}]
    for node in idle:
        if isinstance(assignment := flow.parents[node], ast.Assign):
            assignment.value = node.args[0]
    _share_statistics(flow, [node for node in calls if _has_one_column(node) and flow.needs(node) == {_ADDRESS}])
    return ast.unparse(flow.tree)


def _is_read_by_rows(needs: set[str]) -> bool:
    return needs - {_ADDRESS, _VALUES} == {_ROWS}


def _fold(sizes: ast.Tuple, strides: ast.Tuple) -> None:
    rows = functools.reduce(lambda left, right: ast.BinOp(left, ast.Mult(), right), sizes.elts[:-1])
    sizes.elts, strides.elts = [rows, sizes.elts[-1]], strides.elts[-2:]


def _as_matrix(flow: _Flow, check: ast.Call) -> str:
    """What takes the place of an input's check."""
    name, layout = ast.unparse(check.args[0]), _layout(check)
    readers = [use for use in flow.uses[name] if flow.parents[use] is not check]
    if not (layout and _is_read_by_rows(set().union(*map(flow.needs, readers)))):
        return "pass"
    if any(use.lineno < check.lineno for use in readers):
        return "pass"
    _fold(*layout)
    return f"{name} = reinterpret_tensor({name}, {', '.join(map(ast.unparse, layout))}, 0)"


def _share_statistics(flow: _Flow, allocations: list[ast.Call]) -> None:
    rows: list[list[ast.Call]] = []  # each takes over the buffer of the one before it
    for node in sorted(filter(flow.name_of, allocations), key=lambda node: node.lineno):
        free = (row for row in rows if ast.dump(row[0]) == ast.dump(node) and flow.last_line(row[-1]) < node.lineno)
        if row := next(free, None):
            row.append(node)
        else:
            rows.append([node])
    for number, (first, *later) in enumerate(rows):
        kept = f"statistics{number}"
        for node in [first, *later] if later else ():
            value = f"{kept} = {ast.unparse(node)}" if node is first else kept + f"; del {kept}" * (node is later[-1])
            flow.replace(flow.parents[node], f"{flow.name_of(node)} = {value}")


class _Flow:
    def __init__(self, tree: ast.AST) -> None:
        self.tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.uses: dict[str, list[ast.Name]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.uses[node.id].append(node)

    def needs(self, value: ast.AST) -> set[str]:
        """What its readers need of a tensor."""
        reader = self.parents[value]
        if isinstance(reader, ast.IfExp):
            return self.needs(reader)
        if name := self.name_of(value):
            return set().union(*map(self.needs, self.uses[name]))
        if isinstance(reader, ast.List) and (name := self.name_of(reader)):
            place = list[Any](reader.elts).index(value)
            return set().union(*(self._needs_of_item(use, place) for use in self.uses[name]))
        if isinstance(reader, ast.Attribute) and reader.attr in _ANY_SHAPE:
            return {_VALUES}
        if isinstance(reader, ast.Call):
            function = ast.unparse(reader.func)
            if function.startswith(ROWWISE) and reader.args[0] is value:
                return {_ROWS} | self.needs(reader)
            if function in _VIEWS or function.startswith(_KERNELS):
                return {_ADDRESS}
        return {_SHAPE}

    def last_line(self, value: ast.expr) -> int:
        """On which a tensor that only kernels and views read is used."""
        reader = self.parents[value]
        if name := self.name_of(value):
            return max([value.lineno, *map(self.last_line, self.uses[name])])
        is_view = isinstance(reader, ast.Call) and ast.unparse(reader.func) in _VIEWS
        return self.last_line(reader) if isinstance(reader, ast.Call) and is_view else value.lineno

    def replace(self, statement: ast.AST, text: str) -> None:
        body = vars(self.parents[statement])["body"]
        place = body.index(statement)
        body[place : place + 1] = ast.parse(text).body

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


def _is_input_check(call: ast.Call) -> bool:
    return getattr(call.func, "id", "") == "assert_size_stride" and ast.unparse(call.args[0]).startswith("arg")


def _has_one_column(call: ast.Call) -> bool:
    return _is_allocation(call) and ast.unparse(call.args[0]).endswith(", 1)")


def _viewed_from_start(call: ast.Call) -> str | None:
    match call:
        case ast.Call(ast.Name(id=function), [ast.Name(id=name), _, _, ast.Constant(value=0)]) if function in _VIEWS:
            return name
    return None


def _layout(call: ast.Call) -> tuple[ast.Tuple, ast.Tuple] | None:
    """The sizes and strides, if it makes a contiguous tensor of three dimensions or more."""
    is_view = getattr(call.func, "id", "") in _VIEWS or _is_input_check(call)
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
