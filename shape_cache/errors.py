"""The exceptions of the package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class ShapeCacheError(Exception):
    """Base of the errors that reach a caller."""


class SettingError(ShapeCacheError, ValueError):
    """A setting is unknown, of the wrong type or out of range."""


class WarmListError(ShapeCacheError, ValueError):
    """A warm-up list, or the workflow for it, cannot be read. Nothing has been built."""


class MissError(ShapeCacheError, RuntimeError):
    """A call had no bucket, and `on_miss = error` forbids running it eagerly."""


class Unrepeatable(ShapeCacheError, RuntimeError):
    """A bucket failed after it had begun to overwrite a block's input, so only the whole step can be run again."""


class Miss(Exception):
    """A call cannot run compiled. Dispatch catches this and reports its message as the reason."""


class Interrupted(Miss):
    """Its bucket has failed after a patch had run. `finish` gives the block's result without running that again."""

    def __init__(self, reason: str, finish: Callable[[], Any]) -> None:
        super().__init__(reason)
        self.finish = finish


class BuildFailed(Miss):
    """The block was traced, and its graph could not be built."""


class NotWarm(Miss):
    """No bucket covers the call, and a setting forbids a build."""

    def __init__(self, reason: str, steps: Sequence[Any] | None = None) -> None:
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
