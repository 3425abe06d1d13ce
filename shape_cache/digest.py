"""Short hashes that are equal in every process and install."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any


def digest(value: Any) -> str:
    """16 hex digits for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def code_digest(functions: Iterable[FunctionType]) -> str:
    """A hash of what these functions do, and the global functions that they name, torch's apart.

    Files, positions and comments do not count.
    """
    reached = set(functions)
    pending = list(reached)
    while pending:
        function = pending.pop()
        for value in map(function.__globals__.get, _names(function.__code__)):
            if (
                isinstance(value, FunctionType)
                and value not in reached
                and not str(value.__module__).startswith("torch")
            ):
                reached.add(value)
                pending.append(value)
    return digest(sorted({digest(_portable(function.__code__)) for function in reached}))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _portable(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_portable(item) for item in value.co_consts]]
    if isinstance(value, frozenset):  # the order of a set of strings differs between processes
        return sorted(map(repr, value))
    return repr(value)
