"""Short hashes that are equal in every process and install."""

from __future__ import annotations

import hashlib
import inspect
import json
from types import CodeType
from typing import Any


def digest(value: Any) -> str:
    """16 hex digits for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def function_digest(function: Any) -> str:
    """A hash of what a function does. Its file, its position and its comments do not count."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return digest(_portable(code))


def _portable(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_portable(item) for item in value.co_consts]]
    if isinstance(value, frozenset):  # the order of a set of strings differs between processes
        return sorted(map(repr, value))
    return repr(value)
