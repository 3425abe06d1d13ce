"""What a model's jobs have gained and waited, until it is in the store's notes; and that as a user is shown it."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from ..store.notes import Notes
from ..timing.gains import Gain, Saving


class Measured(NamedTuple):
    """A job's model calls at one size."""

    size: str  # empty where the host does not tell
    workload: dict[str, Any]
    calls: int
    pairs: int  # of block calls, on which the saving rests
    seconds: float
    likely: float
    least: float
    most: float
    label: str = ""  # the model's file

    @property
    def gain(self) -> Gain:
        return Gain(self.seconds, Saving(self.likely, self.least, self.most))

    def to_json(self) -> dict[str, Any]:
        speed, *bounds = (round(factor, 3) for factor in self.gain.speeds)
        sides = {"compiled": self.seconds, "eager": self.seconds * self.gain.speeds[0]}
        return {
            **{"size": self.size, "workload": self.workload, "speed": speed, "speed_range": bounds},
            **{"gain": str(self.gain)},
            **{side: {"seconds": round(total / self.calls, 6), "calls": self.pairs} for side, total in sides.items()},
        }


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsaved = Notes()

    def add(self, sizes: list[Measured], label: str | None, waited: float) -> None:
        speeds = {f"{it.size} {it.workload.get('guidance')}": list(it._replace(label=label or "")) for it in sizes}
        with self._lock:
            self._unsaved.add(Notes(speeds=speeds, totals=[*Saving.total(it.gain.saving for it in sizes), waited]))

    def write_into(self, notes: Notes, *, for_good: bool) -> None:
        with self._lock:
            notes.speeds, notes.totals = self._unsaved.speeds, self._unsaved.totals
            self._unsaved = Notes() if for_good else self._unsaved


def gains_in(notes: Notes, *, measures: bool) -> dict[str, Any]:
    measured, (*saving, waited) = [Measured(*item) for item in notes.speeds.values()], notes.totals
    speed = "Its speed is measured during the first compiled jobs." if measures else None
    for last in measured[-1:]:
        where = "".join(f" {word} {what}" for word, what in (("for", last.label), ("at", last.size)) if what)
        speed = f"Last measured{where}: {last.gain}."
    return {
        "speeds": [item.to_json() for item in measured if item.workload],
        "saved_seconds": round(saving[0] - waited, 3) if measured else None,
        "speed_words": speed,
        "saved_words": f"Time saved so far: {Saving(*saving).words(waited)}." if measured else None,
    }
