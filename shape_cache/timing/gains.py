"""What compiling has gained, with the bounds that its timings leave, and in words that are no finer than those."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..util.amounts import span_words, time_words


class Saving(NamedTuple):
    """In seconds. It is negative for a loss."""

    likely: float = 0.0
    least: float = 0.0
    most: float = 0.0

    @classmethod
    def total(cls, savings: Iterable[Saving]) -> Saving:
        return cls(*map(sum, zip(*savings, strict=True)))

    def times(self, factor: float) -> Saving:
        return Saving(*(seconds * factor for seconds in self))

    def words(self, waited: float) -> str:
        """Less the time that jobs have `waited` for builds and restores."""
        likely, least, most = (seconds - waited for seconds in self)
        if least <= 0:
            cause = f", after {time_words(waited)} of waiting for builds" if waited >= 1 else ""
            return ("none yet" if most <= 0 else "too little to tell") + cause
        if most < 1:
            return "under a second"
        return f"about {time_words(likely)}" if most - least < likely / 2 else span_words(least, most)


class Gain(NamedTuple):
    """Of calls that took `seconds`."""

    seconds: float
    saving: Saving

    @property
    def speeds(self) -> tuple[float, ...]:
        """The likely, the least and the most times as fast as uncompiled."""
        return tuple(max(1 + saved / self.seconds, 0.01) for saved in self.saving)

    def __str__(self) -> str:
        likely, least, most = self.speeds
        digits = 2 if most - least < 0.04 and 0.87 < likely < 1.15 else 1
        if least <= 1 <= most and max(1 - least, most - 1) < 0.05:
            return "about as fast as uncompiled"
        if least <= 1 <= most:
            return f"not clearly faster than uncompiled ({least:.1f}x to {most:.1f}x)"
        if round(1 / likely, digits) > 1:
            return f"{_factor(1 / likely, 1 / most, 1 / least, digits)} slower than uncompiled"
        return (
            f"{'about' if round(likely, digits) == 1 else _factor(likely, least, most, digits)} as fast as uncompiled"
        )


def _factor(likely: float, least: float, most: float, digits: int) -> str:
    if most - least <= 0.15 * likely:
        return f"about {likely:.{digits}f}x"
    return f"{least:.{digits}f}x to {most:.{digits}f}x"
