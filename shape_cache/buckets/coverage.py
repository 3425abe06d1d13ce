"""Which calls a bucket serves, decided and explained without tracing."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from ..quirks.argument_names import dimension_words
from .expressions import Expression, holds, sizes_in

MAX_32_BIT_INDEX = 2**31 - 1
_BOUNDS = {"==": "{}", ">=": "{} or more", "<=": "{} or less", "!=": "anything but {}"}


def is_index_limit(condition: Expression) -> bool:
    """Whether it keeps a buffer within a GPU kernel's 32-bit indices. Torch may move a constant term to the bound."""
    match condition:
        case ["<=", _, int(bound)]:
            return MAX_32_BIT_INDEX // 2 < bound < MAX_32_BIT_INDEX * 2
    return False


@dataclass(frozen=True)
class Shapes:
    """A call's arguments without their data. A leaf is named like `img` or `vec.0.shift`."""

    tensors: dict[str, str]  # leaf -> dtype, rank and device
    values: dict[str, str]  # leaf -> repr, for None, numbers and strings
    sizes: dict[str, int]  # "img:1" for a dimension; the bare leaf for an integer

    @property
    def batch(self) -> str | None:
        """The name of the size taken for the batch: the first dimension of the first tensor."""
        return next((f"{leaf}:0" for leaf in self.tensors if f"{leaf}:0" in self.sizes), None)

    def shape(self, leaf: str) -> list[int]:
        return [size for name, size in self.sizes.items() if name.rpartition(":")[0] == leaf]

    def words(self, size: str) -> str:
        leaf, _, dimension = size.rpartition(":")
        if leaf not in self.tensors:
            return size
        if size == self.batch:
            return "batch"
        return dimension_words(leaf, int(dimension), len(self.shape(leaf)))


class Batched(NamedTuple):
    """A size that follows the batch. It is written as `x`, `x:3` for another dimension, or `x*2` for a multiple."""

    leaf: str
    dimension: int = 0
    factor: int = 1

    def __str__(self) -> str:
        return self.leaf + f":{self.dimension}" * bool(self.dimension) + f"*{self.factor}" * (self.factor > 1)

    @classmethod
    def parse(cls, text: str, leaves: Container[str]) -> Batched:
        found = None if text in leaves else re.fullmatch(r"(.*?)(?::(\d+))?(?:\*(\d+))?", text)
        return cls(found[1], int(found[2] or 0), int(found[3] or 1)) if found else cls(text)


@dataclass(frozen=True)
class Coverage:
    example: Shapes  # the call that was traced; `values` has only those that the graph depends on
    unbacked: list[str]  # the sizes that are the unbacked batch, as `Batched` writes them
    conditions: list[Expression]  # all that tracing and Inductor assumed about the sizes

    def covers(self, call: Shapes) -> bool:
        return self.takes_arguments(call) and not self._failed(call)

    @property
    def indexes_in_32_bits(self) -> bool:
        return any(map(is_index_limit, self.conditions))

    def is_batch_1(self, call: Shapes) -> bool:
        leaf, dimension, _ = Batched.parse(self.unbacked[0], call.tensors) if self.unbacked else (None, 0, 1)
        return call.sizes.get(f"{leaf}:{dimension}" if leaf else call.batch or "") == 1

    def takes_arguments(self, call: Shapes) -> bool:
        """Whether the call differs in its sizes at most."""
        return not self._other_arguments(call)

    def differences(self, call: Shapes) -> list[str]:
        """Why the call is not covered, the most telling difference first."""
        failed = sorted(self._failed(call), key=lambda condition: call.batch not in sizes_in(condition))
        return self._other_arguments(call) or [self._explain(condition, call) for condition in failed]

    def _other_arguments(self, call: Shapes) -> list[str]:
        built = {**self.example.tensors, **self.example.values}
        given = {**call.tensors, **call.values}
        return [
            f"{leaf} is {given.get(leaf, 'not given')}; it was built "
            + (f"for {built[leaf]}" if leaf in built else "without it")
            for leaf in {**call.tensors, **built}
            if given.get(leaf) != built.get(leaf)
        ]

    def _failed(self, call: Shapes) -> list[Expression]:
        return [
            condition
            for condition in self.conditions
            if not (all(name in call.sizes for name in sizes_in(condition)) and holds(condition, call.sizes))
        ]

    def _explain(self, condition: Expression, call: Shapes) -> str:
        names = sizes_in(condition)
        facts = " and ".join(f"{call.words(name)} is {call.sizes.get(name, 'not given')}" for name in names)
        if is_index_limit(condition):
            return f"{facts}; that is too large for its build's 32-bit indexing"
        match condition:
            case ["==", str(), str()]:
                return f"{facts}; it was built with the two tied"
            case [relation, str(), int(bound)] if relation in _BOUNDS:
                return f"{facts}; it was built for {_BOUNDS[relation].format(bound)}"
        traced = " and ".join(str(self.example.sizes[name]) for name in names)
        return f"{facts}; it was built for sizes like {traced}, and does not cover that"
