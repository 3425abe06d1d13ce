"""Times each bucket against eager on the user's own machine, inside real jobs.

Some of a region's calls run eagerly in turn with compiled ones, and each is timed by a `Stopwatch`. So nothing runs
twice and nothing waits for the device. The verdict is kept in the store.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..util.recent import Recent
from .gains import Saving
from .stopwatch import Stopwatch

# The lead in pairs that settles it for each side. Timing goes on until there is one, so that chance does not decide.
PAIRS, PAIRS_IF_SLOWER, MOST_PAIRS = 5, 9, 25
FEWEST_PAIRS = 3  # from which a gain is told, with wide bounds, while timing goes on
_SLOWER_BY = 1.02
_SLOWER_SECONDS = 7 * 24 * 3600  # after which such a bucket is timed again
_KEPT_CASES = 32


class Verdict(NamedTuple):
    compiled: float  # median seconds of a call
    eager: float
    elements: int  # of the calls' largest tensor
    is_slower: bool
    at: float
    least: float  # these bound the seconds that a call saves
    most: float
    pairs: int

    @property
    def saving(self) -> Saving:
        likely = self.eager - self.compiled
        return Saving(likely, min(self.least, likely), max(self.most, likely))

    @property
    def is_current(self) -> bool:
        return not self.is_slower or 0 <= time.time() - self.at < _SLOWER_SECONDS


@dataclass(eq=False)
class Pace:
    """Of one region at one size. Sizes within a factor of two share a `name`, and so a verdict."""

    name: str
    elements: int
    verdicts: dict[str, Verdict]
    unread: deque[tuple[bool, Stopwatch]] = field(default_factory=deque)
    seconds: dict[bool, list[float]] = field(default_factory=lambda: {True: [], False: []})  # by whether compiled
    wanted: int = PAIRS

    @property
    def verdict(self) -> Verdict | None:
        return self.verdicts.get(self.name)

    @property
    def estimate(self) -> Verdict | None:
        """The verdict, or what the pairs so far say."""
        return self.verdict or (self._so_far() if min(map(len, self.seconds.values())) >= FEWEST_PAIRS else None)

    def next_is_compiled(self) -> bool | None:
        """Which way the next timed call goes, or None if no more are needed yet."""
        taken = sum(map(len, self.seconds.values())) + len(self.unread)
        return taken % 4 in (0, 3) if taken < 2 * self.wanted else None  # so that each side gets every other block

    def read(self, *, wait: bool) -> None:
        while self.unread and (wait or self.unread[0][1].ready):
            is_compiled, watch = self.unread.popleft()
            self.seconds[is_compiled].append(watch.seconds())
        compiled, eager = self.seconds[True], self.seconds[False]
        if self.verdict or min(len(compiled), len(eager)) < self.wanted:
            return
        lead = sum(1 if one <= _SLOWER_BY * other else -1 for one, other in zip(compiled, eager, strict=False))
        missing = min(PAIRS - lead, PAIRS_IF_SLOWER + lead, MOST_PAIRS - self.wanted)
        if missing > 0:
            self.wanted += missing
            return
        found = self._so_far()
        self.verdicts[self.name] = found._replace(is_slower=lead < 0 and found.compiled > _SLOWER_BY * found.eager)

    def _so_far(self) -> Verdict:
        compiled, eager = self.seconds[True], self.seconds[False]
        saved = sorted(other - one for one, other in zip(compiled, eager, strict=False))
        rank = max(round(len(saved) / 2 - math.sqrt(len(saved))), 0)  # the median's 95% interval, whatever the noise
        medians = statistics.median(compiled), statistics.median(eager)
        return Verdict(*medians, self.elements, False, time.time(), saved[rank], saved[-1 - rank], len(saved))


@dataclass(eq=False)
class Case:
    """Model calls that are alike in all that bears on their time."""

    paces: dict[Hashable, Pace] = field(default_factory=dict)  # by `place_of`
    calls: int = 0  # that have ended. The first loads weights and tunes, so it is not timed
    was_compiled: bool = False  # the last of them, wholly
    needs_compiling: bool = False  # an eager call has run out of memory


class Paces:
    def __init__(self, stored: Callable[[], dict[str, list[Any]]]) -> None:
        self._stored = stored
        self._verdicts: dict[str, Verdict] | None = None
        self._cases: Recent[Hashable, Case] = Recent(_KEPT_CASES)

    def case(self, setup: Hashable) -> Case:
        case = self._cases[setup] = self._cases.get(setup) or Case()
        return case

    def pace(self, name: str, elements: int) -> Pace:
        if self._verdicts is None:
            found = {name: Verdict(*values) for name, values in self._stored().items()}
            self._verdicts = {name: verdict for name, verdict in found.items() if verdict.is_current}
        return Pace(name, elements, self._verdicts)

    def to_json(self) -> dict[str, list[Any]]:
        return {name: list(verdict) for name, verdict in (self._verdicts or {}).copy().items()}


def place_of(region_id: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Tells a model call's block calls apart, before anything else is known of them."""
    for value in args or kwargs.values():
        if isinstance(value, Tensor):
            return region_id, value.shape
    return region_id, None
