"""The record of one run, as data and in words."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from ..settings import Settings
from ..timing.forecast import Forecast
from ..timing.gains import Gain
from .advice import advice_for
from .misses import MissRecord

KEPT_REASONS = 32
_noting = threading.Lock()
_ALL_BUT_GLUE = 0.9  # a UNet has up to a tenth of its stacks' weights between their blocks


@dataclass(frozen=True)
class Activity:
    """What a run is waiting for."""

    phase: str  # "building", "restoring", "tracing", "verifying" or "storing"
    region: str
    number: int  # among the regions that this run has waited for
    regions: int
    forecast: Forecast | None  # for a build
    since: float = field(default_factory=time.perf_counter)

    def to_json(self) -> dict[str, Any]:
        data, seconds = vars(self).copy(), time.perf_counter() - self.since
        del data["forecast"], data["since"]
        left = self.forecast.to_json(seconds, possible=self.regions - self.number) if self.forecast else {}
        return {"seconds": round(seconds, 1), **data, "seconds_left": None, "time_left": None, **left}


@dataclass
class RunRecord:
    model_hash: str
    architecture: str
    settings: Settings
    prompt_id: str | None = None
    node_id: str | None = None
    workflow_id: str | None = None
    label: str | None = None  # the name of the model's file
    started_at: float = field(default_factory=time.time)
    state: str = "running"  # then "finished" or "failed"
    cancelled: bool = False  # if it has failed by that
    frozen: bool = False
    built: int = 0
    restored: int = 0
    queued_builds: bool = False  # whether it has left builds to the background, none of them failed or refused
    compiled_calls: int = 0
    eager_calls: int = 0
    timed_calls: int = 0  # that ran eagerly only in order to be timed
    in_pieces: bool = False  # whether a block was compiled around something that ran live
    chosen_share: float = 1.0  # of the blocks' weights, those that are in a region at all
    wait_seconds: float = 0.0
    compiled_seconds: float = 0.0  # in model calls whose blocks all ran compiled, less their waits
    mixed_seconds: float = 0.0
    eager_seconds: float = 0.0
    gain: Gain | None = None  # of its model calls
    peak_vram_bytes: int | None = None
    activity: Activity | None = None
    sizes: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    misses: list[MissRecord] = field(default_factory=list)

    def note(self, reason: str) -> None:
        with _noting:
            if reason not in self.reasons and len(self.reasons) < KEPT_REASONS:
                self.reasons.append(reason)

    def reword(self, change: Callable[[str], str]) -> None:
        with _noting:
            self.reasons[:] = map(change, self.reasons)

    def to_json(self, *, brief: bool = False) -> dict[str, Any]:
        """Safe while the run goes on in another thread. `brief` leaves out the misses."""
        data = vars(self).copy()
        data.update({name: round(value, 3) for name, value in data.items() if type(value) is float})
        misses, activity, gain = data.pop("misses"), data["activity"], data["gain"]
        speed, *bounds = (round(factor, 2) for factor in gain.speeds) if gain else (None,)
        data.update(
            settings=asdict(self.settings),
            activity=activity and activity.to_json(),
            sizes=list(self.sizes),
            reasons=list(self.reasons),
            summary=self.summary(),
            advice=self.advice(),
            gain=gain and str(gain),
            speed=speed,
            speed_range=bounds or None,
            saved_seconds=gain and round(gain.saving.likely, 3),
            compiled_share=round(self.compiled_share, 3),
        )
        return data if brief else {**data, "misses": [vars(miss).copy() for miss in misses.copy()]}

    @property
    def compiled_share(self) -> float:
        return self.chosen_share * self.compiled_calls / max(self.compiled_calls + self.eager_calls, 1)

    def summary(self) -> str:
        """A few words for someone who has never heard of a guard or a symbol."""
        pieces = "; a part of its blocks runs uncompiled" * (self.in_pieces and self._outcome().startswith("compiled"))
        return self._outcome() + pieces + (f"; {self.gain}" if self.gain and self.state != "failed" else "")

    def advice(self) -> str | None:
        """The one thing to do about what did not run compiled."""
        missed = next((miss for miss in self.misses.copy() if miss.outcome != "built"), None)
        return (
            advice_for(missed, self.reasons.copy(), self.settings.scope) if missed or not self.compiled_calls else None
        )

    def _ending(self) -> str:
        return "cancelled" if self.cancelled else "failed"

    def _outcome(self) -> str:
        causes = {miss.outcome: miss.cause for miss in reversed(self.misses.copy())}  # the first of each
        if "stopped" in causes:
            return f"stopped: {causes['stopped']}"
        if self.state == "failed":
            return self._ending()
        if self.eager_calls or (self.compiled_calls and self.chosen_share < _ALL_BUT_GLUE):
            share = min(max(self.compiled_share, 0.01), 0.99)
            how = f"partly compiled ({share:.0%})" if self.compiled_calls else "not compiled"
            cause = causes.get("eager") if self.eager_calls else "only parts of its blocks can be compiled"
            return f"{how}: {cause}" if cause else how
        if not self.compiled_calls:
            return "starting" if self.state == "running" else "nothing was compiled"
        if self.built:
            return f"compiled, after {self.wait_seconds:.0f} s of building"
        return "compiled, restored from disk" if self.restored else "compiled, with no build"

    def line(self) -> str:
        node = f"node {self.node_id}, " if self.node_id else ""
        flags = (", frozen" if self.frozen else "") + (f", {self._ending()}" if self.state == "failed" else "")
        counts = (
            f"{self.compiled_calls} calls compiled, {self.eager_calls} uncompiled; "
            f"{self.built} built, {self.restored} restored; waited {self.wait_seconds:.1f} s."
        )
        model = f"{self.architecture} ({node}{self.model_hash[:8]}{flags})"
        gain = [f"It ran {self.gain}."] if self.gain else []
        return " ".join([f"Shape Cache: {model}: {counts}", *gain, *self.reasons])
