"""Makes the sizes that follow the batch one unbacked symbol, and lets a block branch on sizes all the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from ..buckets.coverage import Batched
from .frame import Frame
from .isolation import wrapped
from .versions import mark_unbacked_batch

Argument = tuple[int, Any]  # 0 and a place among the positional ones, or 1 and a keyword
Tie = tuple[Argument, int, Argument]  # the first dimension of one is so many times that of the other
_is_building = ContextVar("building", default=False)


def mark(frame: Frame, unbacked: Sequence[str]) -> tuple[Tie, ...]:
    """Gives what the trace has to be told besides."""
    sizes = [Batched.parse(text, frame.tensors) for text in unbacked]
    places = {name: (int(kind == "kwargs"), key) for (kind, key), name in frame.names.items()}
    batch = next((places[leaf] for leaf, *facts in sizes if leaf in places and facts == [0, 1]), None)
    ties = []
    for leaf, dimension, factor in sizes:
        if factor > 1 and batch and leaf in places:
            ties.append((places[leaf], factor, batch))
        if factor == 1 or (batch and leaf in places):
            mark_unbacked_batch(frame.tensors[leaf], dimension, factor)
    return tuple(ties)


def branching_on_sizes() -> contextlib.AbstractContextManager[None]:
    """A branch on a size goes as in the traced call, and becomes a condition of the bucket."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return wrapped(ShapeEnv, "evaluate_expr", _as_traced)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Inductor asks whether a slice happens to be dense, and "no" is then safe. To the block's own code it is not."""
    token = _is_building.set(True)
    try:
        yield
    finally:
        _is_building.reset(token)


def _as_traced(evaluate: Callable[..., Any], shapes: Any, expression: Any, *args: Any, **kwargs: Any) -> Any:
    import sympy
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        return evaluate(shapes, expression, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        if _is_building.get() and isinstance(expression, sympy.Or) and all(it.is_Equality for it in expression.args):
            return sympy.false
        batches, sizes = getattr(shapes, "var_to_hint_override", {}), getattr(shapes, "backed_var_to_val", {})
        batch = min(batches.values(), default=1)
        answer, *others = (
            expression.subs({**sizes, **{it: size // batch * other for it, size in batches.items()}})
            for other in (batch, 1, 2)
        )
        is_limit = getattr(expression, "rel_op", "==") not in ("==", "!=") and expression.free_symbols - batches.keys()
        # A size that depends on values has no answer. One that tells the batches apart is for a backed batch.
        if answer.free_symbols or not (is_limit or others == [answer] * 2):
            raise
    condition = sympy.Eq(expression, answer) if answer.is_number else expression if answer else ~expression
    shapes.guard_or_defer_runtime_assert(condition, "a branch on a size")
    return answer
