"""Decides where a bucket is built, if at all. A job asks when it misses, and the builder again before each attempt."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ..cache.build_state import BuildState
from ..errors import Frozen, NotWarm, OverLimit

_TRIES = 2  # for one region, of workers that crash, hang or run out of memory
_MOST_FAILED_BUILDS = 32  # a block whose guards fail on every call must not be built for ever


class Where(enum.Enum):
    REFUSE = enum.auto()
    WORKER = enum.auto()
    IDLE = enum.auto()  # in the host's process, while it has no job
    NOW = enum.auto()  # in a job, which waits. To the builder that means the next job


@dataclass(frozen=True)
class Situation:
    """What holds for one call, and for the job or the host that asks."""

    failed_build: str | None = None
    failed_trace: str | None = None
    is_frozen: bool = False
    is_over_limit: bool = False
    waits: bool = False  # by the job's own settings
    has_idle_time: bool = False
    is_queue_full: bool = False
    no_worker_because: str | None = None
    in_job_because: str | None = None


class Decision(NamedTuple):
    where: Where
    why: str = ""
    forbidden_by: type[NotWarm] | None = None  # for a refusal that a setting causes


def decide(state: BuildState, situation: Situation) -> Decision:
    if situation.failed_build:
        return Decision(Where.REFUSE, situation.failed_build)
    if situation.is_frozen:
        return Decision(Where.REFUSE, "the model is frozen", Frozen)
    if situation.failed_trace:
        return Decision(Where.REFUSE, situation.failed_trace)
    if situation.is_over_limit:
        return Decision(Where.REFUSE, "it has reached max_graphs", OverLimit)
    if len(state.failed_builds) >= _MOST_FAILED_BUILDS:
        return Decision(Where.REFUSE, state.failed_builds[-1].reason)
    if situation.waits:
        return Decision(Where.NOW)
    if why := situation.in_job_because or state.in_job_because:
        return Decision(Where.NOW, why)
    if state.obstacle:
        return Decision(Where.REFUSE, f"it cannot be built here: {state.obstacle}")
    if len(state.losses) >= _TRIES:
        advice = f"After {_TRIES} failures it is not tried again; switch background off to build it"
        return Decision(Where.REFUSE, f"{state.losses[-1]}. {advice}")
    if situation.is_queue_full:
        return Decision(Where.REFUSE, "too many builds are waiting")
    if why := situation.no_worker_because or state.no_worker_because:
        return Decision(Where.IDLE if situation.has_idle_time else Where.NOW, why)
    return Decision(Where.WORKER)
