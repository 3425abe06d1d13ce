"""Keeps a model's Python frames inside one piece of memory.

From 3.11 on, Python keeps frames in pieces of 16 KB, and gives a piece back to the system when its last frame ends.
Where the boundary happens to fall inside a block, each layer's call maps and unmaps memory, which slows a step down.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def with_headroom(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


# A frame of just over 32 KB gets a piece of 64 KB, and the frames above it get the rest.
with_headroom.__code__ = with_headroom.__code__.replace(co_stacksize=4100)
