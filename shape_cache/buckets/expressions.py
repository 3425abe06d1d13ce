"""Arithmetic on sizes as JSON, so that a bucket's conditions are checked without running stored code.

An expression is a number, the name of a size, or `[operator, operand, ...]`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Expression = Any

OPERATORS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
    "not": operator.not_,
    "max": max,
    "min": min,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "int": int,
    "float": float,
    "sqrt": math.sqrt,
}


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, str):
        return sizes[expression]
    if isinstance(expression, list):
        return OPERATORS[expression[0]](*(evaluate(operand, sizes) for operand in expression[1:]))
    return expression


def holds(condition: Expression, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except (ArithmeticError, ValueError):
        return False


def sizes_in(expression: Expression) -> list[str]:
    if isinstance(expression, list):
        return list(dict.fromkeys(name for operand in expression[1:] for name in sizes_in(operand)))
    return [expression] if isinstance(expression, str) else []
