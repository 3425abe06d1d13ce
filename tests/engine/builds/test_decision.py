"""Where a bucket is built. Nothing here traces or builds."""

import pytest

from shape_cache.builds.decision import Situation, Where, decide
from shape_cache.cache.build_state import BuildState, FailedBuild
from shape_cache.errors import Frozen, OverLimit

LOST = {"losses": ["it was killed", "it crashed"]}
FOREIGN = {"no_worker_because": "another pack's class"}


@pytest.mark.parametrize(
    ("state", "situation", "where", "why"),
    [
        ({}, {}, Where.WORKER, ""),
        ({}, {"has_idle_time": True}, Where.WORKER, ""),
        ({}, {"waits": True}, Where.NOW, ""),
        ({}, {**FOREIGN, "has_idle_time": True}, Where.IDLE, "another pack's class"),
        (FOREIGN, {"has_idle_time": True}, Where.IDLE, "another pack's class"),
        (FOREIGN, {}, Where.NOW, "another pack's class"),
        ({"in_job_because": "it needs the call"}, {"has_idle_time": True}, Where.NOW, "it needs the call"),
        ({"losses": ["it was killed"]}, {}, Where.WORKER, ""),
        (LOST, {}, Where.REFUSE, "it crashed. After 2 failures"),
        (LOST, {"waits": True}, Where.NOW, ""),
        ({"obstacle": "no compiler"}, {}, Where.REFUSE, "it cannot be built here: no compiler"),
        ({}, {"is_queue_full": True}, Where.REFUSE, "too many builds"),
        ({}, {"failed_build": "it failed", "is_frozen": True}, Where.REFUSE, "it failed"),
        ({}, {"failed_trace": "it breaks", "waits": True}, Where.REFUSE, "it breaks"),
        ({"failed_builds": [FailedBuild("it failed", [])] * 31}, {"waits": True}, Where.NOW, ""),
        ({"failed_builds": [FailedBuild("it failed", [])] * 32}, {"waits": True}, Where.REFUSE, "it failed"),
    ],
)
def test_where_and_why(state, situation, where, why):
    decision = decide(BuildState(**state), Situation(**situation))
    assert (decision.where, decision.why.startswith(why), bool(decision.why)) == (where, True, bool(why))
    assert decision.forbidden_by is None


@pytest.mark.parametrize("state", [{}, FOREIGN, {"in_job_because": "it needs the call"}])
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(("fact", "setting"), [("is_frozen", Frozen), ("is_over_limit", OverLimit)])
def test_nothing_gets_a_build_past_freeze_or_max_graphs(state, waits, fact, setting):
    decision = decide(BuildState(**state), Situation(**{fact: True}, waits=waits))
    assert (decision.where, decision.forbidden_by) == (Where.REFUSE, setting)
