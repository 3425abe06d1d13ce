"""The exceptions of the package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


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


class Place(NamedTuple):
    """A line of a model's source at which a trace has failed."""

    file: str  # with its folder, and no more
    line: int
    callee: str  # the name of the function that it had called, if the cause is in there


@dataclass(frozen=True)
class Obstacles:
    """What no graph can hold in a block. Paths are dotted, and start inside it."""

    paths: frozenset[str] = frozenset()  # of parts and methods that have been hooked or replaced
    swapped: frozenset[str] = frozenset()  # of those that only the host knows to be foreign
    patches: frozenset[str] = frozenset()  # by the names under which its code looks for them
    arguments: frozenset[str] = frozenset()  # that are foreign code
    places: frozenset[Place] = frozenset()

    def __or__(self, other: Obstacles) -> Obstacles:
        return Obstacles(*(vars(self)[name] | theirs for name, theirs in vars(other).items()))


class Obstructed(Miss):
    """The block is no graph as a whole, and may be compiled in pieces."""

    def __init__(self, reason: str, obstacles: Obstacles) -> None:
        super().__init__(reason)
        self.obstacles = obstacles

    def __reduce__(self) -> tuple[Any, ...]:
        return Obstructed, (str(self), self.obstacles)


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
    DONE = "had no build yet, and has one now"
    UNMET = "had no build, and did not get all that it needs in the background"


def summary(error: BaseException) -> str:
    """An error's type and first line, short enough to stand in a reason."""
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, Miss):
        return lines[0]
    return f"{type(error).__name__}: {lines[0][:240]}".rstrip(":. ")
