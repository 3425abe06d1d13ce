"""Turns what torch assumed about a graph's sizes into a `Coverage`.

Dynamo's guards are not enough for that: assumptions about an unbacked size become run-time asserts,
and the guards that Inductor adds (32-bit indexing, say) are not made again by a restore.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from ...buckets.coverage import Coverage, Shapes
from ...buckets.expressions import Expression
from ..frame import Frame
from .inspection import placeholders, value_of

# By the name of the sympy class, torch's own included.
_OPERATORS = {
    **{"Add": "+", "Mul": "*", "Pow": "**", "PowByNatural": "**", "FloatPow": "**", "Abs": "abs"},
    **{"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "IntTrueDiv": "/", "FloatTrueDiv": "/"},
    **{"Equality": "==", "Unequality": "!=", "And": "and", "Or": "or", "Not": "not", "Max": "max", "Min": "min"},
    **{"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">"},
    **{"floor": "floor", "FloorToInt": "floor", "ceiling": "ceil", "CeilToInt": "ceil", "TruncToInt": "int"},
    **{"ToFloat": "float", "OpaqueUnaryFn_sqrt": "sqrt"},
}


class Assumptions:
    """Made inside Dynamo's backend, while the trace's shape environment is open."""

    def __init__(self, graph: fx.GraphModule, frame: Frame, shapes: Shapes) -> None:
        context = cast(Any, torch._guards.TracingContext.get())
        self._env, self._guards = context.fake_mode.shape_env, context.guards_context.dynamo_guards
        self._frame, self._shapes = frame, shapes
        self._sizes = dict(self._traced_sizes())  # by the name of the size: an int or a symbol
        self._names: dict[Any, str] = {}  # by symbol: the first size that has it
        for name, size in self._sizes.items():
            if not isinstance(size, int):
                self._names.setdefault(size, name)
        self._fix_other_sizes(graph)
        self.complete = True  # whether the coverage has said all that is assumed of the arguments' sizes

    def coverage(self, unbacked: list[str]) -> Coverage:
        guarded = {self._frame.name_of(guard.originating_source) for guard in self._guards}
        values = {
            name: text for name, text in self._shapes.values.items() if name in guarded and name not in self._sizes
        }
        conditions = {repr(condition): condition for condition in self._conditions()}
        return Coverage(replace(self._shapes, values=values), unbacked, list(conditions.values()))

    def update_asserts(self) -> None:
        """Inductor writes an assert as it was made, perhaps with a size that has since turned out to be a constant."""
        for items in self._env.deferred_runtime_asserts.values():
            updated = [replace(item, expr=self._env.replace(item.expr)) for item in items]
            items[:] = [item for item in updated if item.expr != True]  # noqa: E712 (a sympy value)

    def _traced_sizes(self) -> Iterator[tuple[str, Any]]:
        found: dict[str, Any] = {}
        for tracked in self._env.tracked_fakes:
            name = self._frame.name_of(tracked.source)
            if isinstance(tracked.fake, Tensor) and name in self._shapes.tensors:
                found.update({f"{name}:{index}": size for index, size in enumerate(tracked.fake.shape)})
            elif isinstance(tracked.fake, torch.SymInt):
                found[name or ""] = tracked.fake
        for name, actual in self._shapes.sizes.items():
            if name in found:
                # `_expr` is the size's own symbol, before torch replaced it by what it found it to equal.
                symbol = found[name].node._expr if isinstance(found[name], torch.SymInt) else None
                yield name, symbol if symbol is not None and symbol.is_Symbol else actual

    def _fix_other_sizes(self, graph: fx.GraphModule) -> None:
        """Makes constants of the input sizes that are no argument's, since no condition could name them."""
        for node in placeholders(graph):
            value = value_of(node)
            for size in value.shape if isinstance(value, Tensor) else [value]:
                if isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= self._names.keys():
                    int(size)

    def _conditions(self) -> Iterator[Expression]:
        for name, size in self._sizes.items():
            if isinstance(size, int):
                yield ["==", name, size]
            elif self._names[size] != name:
                yield ["==", self._names[size], name]
        for symbol, name in self._names.items():
            equal = self._env.replace(symbol)
            if equal != symbol:
                yield from self._encoded(equal, ["==", name])
            bounds = self._env.var_to_range[symbol]
            for relation, bound in ((">=", bounds.lower), ("<=", bounds.upper)):
                if bound.is_Integer and not equal.is_Integer and abs(bound) < 2**62:
                    yield [relation, name, int(bound)]
        asserts = [item for items in self._env.deferred_runtime_asserts.values() for item in items]
        for assumption in (*self._env.guards, *asserts):
            yield from self._encoded(self._env.replace(assumption.expr), [])

    def _encoded(self, expression: Any, start: list[Any]) -> Iterator[Expression]:
        symbols = expression.free_symbols
        if not (symbols or start) or not symbols <= self._names.keys():
            self.complete &= not start and not symbols & self._names.keys()
            return  # settled, or about something other than the arguments: Dynamo or the graph checks it
        try:
            yield [*start, self._encode(expression)] if start else self._encode(expression)
        except KeyError:  # a function with no operator here: cover only the sizes that were traced
            names = [*start[1:], *sorted(self._names[symbol] for symbol in symbols)]
            yield from (["==", name, self._shapes.sizes[name]] for name in names)

    def _encode(self, expression: Any) -> Expression:
        if expression.is_Symbol:
            return self._names[expression]
        if expression.is_Integer:
            return int(expression)
        if expression.is_Number:
            return float(expression)
        return [_OPERATORS[type(expression).__name__], *map(self._encode, expression.args)]
