"""With the default settings the first job builds, and no edit to the workflow costs another build."""

import pytest
from support import relative_error
from support.workflows import EDITING_TRACE, compile_node, submit_checked, workflow

pytestmark = pytest.mark.comfyui
BLOCKS = {"flux": 12, "wan": 3}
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


def with_and_without(server, model, *chain, **options):
    """The job with these nodes, having checked that they change the picture."""
    nodes = workflow(model, *chain, **options)
    job = submit_checked(server, nodes)
    nodes["sampler"]["inputs"]["model"] = ["loader", 0]
    assert relative_error(job.latents["save"], server.submit(nodes).latents["save"]) > 1e-2
    return job


@pytest.mark.parametrize("model", ["flux", "wan"])
@pytest.mark.parametrize("loader", ["LoraLoaderModelOnly", "LoraLoaderBypassModelOnly"])
def test_a_lora_before_or_after_the_node(warm, model, loader):
    def lora(strength):
        return loader, {"lora_name": f"{model}.safetensors", "strength_model": strength}

    for chain in ((lora(1.0), compile_node()), (compile_node(), lora(0.5))):
        job = with_and_without(warm, model, *chain)
        assert (job.builds, job.compiled) == (0, True)
    removed = submit_checked(warm, workflow(model, compile_node()))
    assert (removed.builds, removed.compiled) == (0, True)


@pytest.mark.parametrize(
    ("model", "patch"),
    [
        ("flux", "UntraceableWeights"),
        ("wan", "UntraceableWeights"),
        ("flux", "AttentionOverride"),
        ("wan", "AttentionOverride"),
        ("flux", "CachedAttention"),
    ],
)
def test_untraceable_weights_and_attention_stay_compiled(warm, model, patch):
    for strength in (0.5, 1.5):
        job = with_and_without(warm, model, compile_node(), (patch, {"strength": strength}))
        assert (job.builds, job.traces, job.compiled) == (0, 0, True)


def test_an_attention_patch_takes_effect_when_added_changed_and_removed(warm):
    for strength in (0.5, 1.5):
        job = with_and_without(warm, "flux", compile_node(), ("AttentionPatch", {"strength": strength}))
        assert (job.builds, job.run["compiled_calls"]) == (0, 0)
        assert "a patch runs inside it (attn1_output_patch)" in job.reasons
    assert submit_checked(warm, workflow("flux", compile_node())).compiled


def test_a_patch_that_overwrites_a_layers_input_takes_effect(warm):
    job = with_and_without(warm, "wan", compile_node(), ("OverwriteLayerInput", {"strength": 3.0}))
    assert (job.builds, job.run["compiled_calls"], job.run["eager_calls"]) == (0, 2 * STEPS, STEPS)
    assert "a patch on self_attn.q overwrites the layer's input" in job.reasons


def test_layers_and_attention_run_under_the_callers_autocast(warm):
    job = submit_checked(warm, workflow("wan", compile_node(), ("Autocast", {"strength": 1.0})), bound=2e-2)
    assert (job.builds, job.compiled) == (1, True)
    assert "autocast changed from off to bfloat16" in job.reasons


def test_scope_whole(warm):
    jobs = [submit_checked(warm, workflow("wan", compile_node(scope="whole"), frames=frames)) for frames in (2, 3)]
    assert [(job.builds, job.run["compiled_calls"], job.run["eager_calls"]) for job in jobs] == [
        (1, STEPS, 0),
        (0, STEPS, 0),
    ]
    job = with_and_without(warm, "wan", compile_node(scope="whole"), ("AttentionOverride", {"strength": 0.5}))
    assert "a patch runs inside it (an attention override)" in job.reasons
