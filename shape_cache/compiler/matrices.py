"""Hands linear layers their tokens as a matrix. Torch would fold and unfold each input, which takes two dispatches.

A tensor is made as a matrix only if nothing that reads it, or what a layer makes of it, would notice.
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
_ANY_SHAPE = ("numel", "device", "reshape")
_ROWS, _MEMORY, _SHAPE = "rows", "memory", "shape"
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def with_matrices(call: str) -> str:
    if ROWWISE not in call:
        return call
    flow = _Flow(ast.parse(call))
    for node in list(flow.parents):
        if isinstance(node, ast.Call) and (layout := _layout(node)) and flow.needs(node) - {_MEMORY} == {_ROWS}:
            sizes, strides = layout
            rows = functools.reduce(lambda left, right: ast.BinOp(left, ast.Mult(), right), sizes.elts[:-1])
            sizes.elts, strides.elts = [rows, sizes.elts[-1]], strides.elts[-2:]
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
        if (uses := self._uses_as_named(value)) is not None:
            return set().union(*map(self.needs, uses))
        if isinstance(reader, ast.List) and (uses := self._uses_as_named(reader)) is not None:
            return set().union(*(self._needs_of_item(use, list[Any](reader.elts).index(value)) for use in uses))
        if isinstance(reader, ast.Attribute) and reader.attr in _ANY_SHAPE:
            return {_MEMORY}
        if isinstance(reader, ast.Call):
            function = ast.unparse(reader.func)
            if function.startswith(ROWWISE) and reader.args[0] is value:
                return {_ROWS} | self.needs(reader)
            if function in _VIEWS or function.startswith(_KERNELS):
                return {_MEMORY}
        return {_SHAPE}

    def _uses_as_named(self, value: ast.AST) -> list[ast.Name] | None:
        match self.parents[value]:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return self._uses[name]
        return None

    def _needs_of_item(self, items: ast.Name, place: int) -> set[str]:
        match reader := self.parents[items]:
            case ast.Subscript(slice=ast.Constant(value=index)):
                return self.needs(reader) if index == place else set()
            case ast.Attribute(attr="clear"):
                return set()
        return {_SHAPE}


def _layout(call: ast.Call) -> tuple[ast.Tuple, ast.Tuple] | None:
    """The sizes and strides, if it makes a contiguous tensor of three dimensions or more."""
    function = getattr(call.func, "id", "")
    match call.args[:2] if function.startswith("empty_strided") else call.args[1:3] if function in _VIEWS else None:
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
