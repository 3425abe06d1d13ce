"""Writes operations into a program's `call`. A Python call costs about what the launch of a small kernel does."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..loading import load
from ..opaque import Site
from .views import with_fewer_views

_OPERATION = re.compile(r"^( *)\w+ = operations\[(\d+)\]\(.*$", re.MULTILINE)


class Inline(NamedTuple):
    """Statements that set a site's `result`. They may use the program's `owners` and `sites`, and these names."""

    lines: tuple[str, ...]
    names: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, *lines: str, **names: Any) -> Inline:
        return cls(lines, tuple(names.items()))


def inlined(
    call: str, scope: dict[str, Any], sites: Sequence[Site], inlines: Sequence[Inline | None]
) -> Callable[..., Any]:
    """For inputs that a shortcut has checked, at sizes that the program has served. `scope` is its module's."""

    def written_in(match: re.Match[str]) -> str:
        inline = inlines[int(match[2])]
        return "\n".join(match[1] + line for line in inline.lines) if inline else match[0]

    names = {name: value for inline in inlines if inline for name, value in inline.names} | {"sites": sites}
    if taken := names.keys() & scope.keys():
        raise ImportError(f"Inductor's module has its own {', '.join(taken)}")
    source = _OPERATION.sub(written_in, call)
    function: Callable[..., Any] = load("shape_cache_program", with_fewer_views(source), scope | names).call
    return function
