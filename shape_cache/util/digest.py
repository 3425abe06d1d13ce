"""Short hashes that are equal in every process and install."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any


def digest(value: Any) -> str:
    """16 hex digits for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_digest(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value) is not None


def code_digest(functions: Iterable[FunctionType], usual: Mapping[str, Any] | None = None) -> str:
    """A hash of what these functions do, and those that they reach. Files, positions and comments do not count."""
    return digest(sorted({digest(portable_code(function.__code__)) for function in reached(functions, usual)}))


def reached(functions: Iterable[FunctionType], usual: Mapping[str, Any] | None = None) -> set[FunctionType]:
    """These functions and the global functions that they name, torch's apart. `usual` ones stand for some names."""
    found = set(functions)
    pending = list(found)
    while pending:
        function = pending.pop()
        for name in (name for code in nested_code(function.__code__) for name in code.co_names):
            value = function.__globals__.get(name)
            value = usual.get(name, value) if usual and value is not None else value
            if isinstance(value, FunctionType) and value not in found and not str(value.__module__).startswith("torch"):
                found.add(value)
                pending.append(value)
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def portable_code(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [portable_code(item) for item in value.co_consts]]
    if isinstance(value, frozenset):  # the order of a set of strings differs between processes
        return sorted(map(repr, value))
    return repr(value)
