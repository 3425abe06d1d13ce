"""With the default settings the first job builds, and no edit to the workflow costs another build."""

import pytest
from support.versions import BACKED
from support.workflows import EDITING_TRACE, compile_node, submit_checked, waiting_node, with_and_without, workflow

pytestmark = pytest.mark.comfyui
BLOCKS = {"flux": 6, "wan": 3}
STEPS = 2


@pytest.mark.parametrize(("model", "regions"), [("flux", 2), ("wan", 1)])
def test_the_editing_trace(server, cold_jobs, model, regions):
    first = cold_jobs[model]
    assert (first.builds, first.run["built"], first.compiled) == (regions, regions, True)
    assert first.compiler_runs > 0
    for edit in EDITING_TRACE[1:]:
        job = submit_checked(server, workflow(model, compile_node(), **edit))
        assert (job.builds, job.traces, job.compiler_runs, job.reasons) == (0, 0, 0, ""), edit
        assert (job.run["compiled_calls"], job.run["eager_calls"]) == (BLOCKS[model] * STEPS, 0), edit


@pytest.mark.parametrize("frames", [1, 3, 9])
def test_other_frame_counts(warm, frames):
    job = submit_checked(warm, workflow("wan", compile_node(), frames=frames, size=(128, 96)))
    assert (job.builds, job.compiled) == (0, True)


@pytest.mark.vectorised
def test_layers_and_attention_run_under_the_callers_autocast(warm):
    job = submit_checked(warm, workflow("wan", waiting_node(), ("Autocast", {"strength": 1.0})), bound=2e-2)
    assert (job.builds, job.compiled) == (1, True)
    assert "autocast changed from off to bfloat16" in job.reasons


def test_scope_whole(warm):
    jobs = [submit_checked(warm, workflow("wan", waiting_node(scope="whole"), frames=frames)) for frames in (2, 3)]
    assert [(job.builds, job.run["compiled_calls"], job.run["eager_calls"]) for job in jobs] == [
        (1, STEPS, 0),
        (BACKED, STEPS, 0),  # torch 2.9 also makes constants of the sizes that position ids are made from
    ]
    assert jobs[0].reasons == "WanModel was built again: scope changed from blocks to whole."
    job = with_and_without(warm, workflow("wan", compile_node(scope="whole"), ("AttentionOverride", {})))
    assert "a patch runs inside it (an attention override)" in job.reasons
