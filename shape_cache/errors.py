"""The exceptions of the package."""

from __future__ import annotations

from collections.abc import Sequence

from .trie import Step


class ShapeCacheError(Exception):
    """Base of the errors that reach a caller."""


class SettingError(ShapeCacheError, ValueError):
    """A setting is unknown, of the wrong type or out of range."""


class WarmListError(ShapeCacheError, ValueError):
    """A warm-up list, or the workflow for it, cannot be read. Nothing has been built."""


class MissError(ShapeCacheError, RuntimeError):
    """A call had no bucket, and `on_miss = error` forbids running it eagerly."""


class Unrepeatable(ShapeCacheError, RuntimeError):
    """A bucket failed in the middle of a block that would give a wrong result if it ran again."""


class Miss(Exception):
    """A call cannot run compiled. Dispatch catches this and reports its message as the reason."""


class NotWarm(Miss):
    """No bucket covers the call, and a setting forbids a build."""

    def __init__(self, reason: str, steps: Sequence[Step] | None = None) -> None:
        super().__init__(reason)
        self.steps = steps  # of the call's own graph, where it was traced


class Frozen(NotWarm):
    """By freeze."""


class OverLimit(NotWarm):
    """By `max_graphs`."""


class Queued(Miss):
    """Its bucket is being built in the background."""

    WORDS = "it is being built in the background"


def summary(error: BaseException) -> str:
    """An error's type and first line, short enough to stand in a reason."""
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, Miss):
        return lines[0]
    return f"{type(error).__name__}: {lines[0][:240]}".rstrip(":. ")
