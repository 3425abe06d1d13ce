"""How long builds have left, going by the model's earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..util.amounts import span_words

_START_SECONDS = 10  # of a worker, and of Inductor


class Forecast(NamedTuple):
    """The seconds that one part takes. The defaults are for a model's very first."""

    least: float = 5
    most: float = 90

    @classmethod
    def after(cls, earlier: Sequence[float]) -> Forecast:
        return cls(min(earlier) / 2, 1.5 * max(earlier) + _START_SECONDS) if earlier else cls()

    def to_json(
        self, seconds: float, *, certain: int = 0, possible: int = 0, has_started: bool = True
    ) -> dict[str, Any]:
        """After `seconds` of one part, with so many more to come."""
        least = max(self.least - seconds, 0) + certain * self.least
        most = self.most - seconds + possible * self.most
        if seconds >= self.most:
            return {"seconds_left": None, "time_left": "taking longer than expected"}
        return {
            "seconds_left": [round(least), round(most)],
            "time_left": span_words(least if least >= 5 else 0, most) + (" left" if has_started else " once it starts"),
        }
