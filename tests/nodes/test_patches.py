"""Patches take effect when added, changed and removed, and never cost a build."""

import pytest
from support.workflows import compile_node, lora, submit_checked, with_and_without, workflow

pytestmark = pytest.mark.comfyui
SMALL = {"size": (64, 64), "tokens": 16}
FROZEN = compile_node(freeze_after_warmup=True, warmup_runs=0)  # so no piece is built


def added_changed_and_removed(server, model, patch, node=None, **inputs):
    """The jobs with the patch at two strengths, one before the node and one after it."""
    weak, strong = ((patch, {"strength": strength, **inputs}) for strength in (0.5, 1.5))
    chains = (weak, node or compile_node()), (node or compile_node(), strong)
    jobs = [with_and_without(server, workflow(model, *chain, **SMALL)) for chain in chains]
    removed = submit_checked(server, workflow(model, compile_node(), **SMALL))
    assert [job.builds for job in (*jobs, removed)] == [0, 0, 0]
    assert (removed.compiled, removed.reasons) == (True, "")
    return jobs


@pytest.mark.parametrize(
    ("model", "patch", "inputs"),
    [
        ("flux", "AttentionOverride", {}),
        ("wan", "AttentionOverride", {}),
        ("flux", "CachedAttention", {}),
        ("flux", "AttentionOutputPatch", {}),
        ("flux", "BlockPatch", {}),
        ("flux", "ModelWrapper", {}),
        ("flux", "StepCache", {}),
        ("flux", "TorchHook", {"path": "double_blocks.1.img_attn.proj"}),
        ("flux", "TorchHook", {"path": "single_blocks.1"}),
    ],
)
def test_a_patch_that_stays_compiled(warm, model, patch, inputs):
    for job in added_changed_and_removed(warm, model, patch, **inputs):
        assert (job.traces, job.compiled, job.reasons) == (0, True, "")


@pytest.mark.parametrize(
    ("patch", "inputs", "whole", "named"),
    [
        ("QueryPatch", {}, 0, "(attn1_patch from QueryPatch.run in probe_pack)"),
        ("ReplacedPart", {}, 10, "(an object patch on img_mlp from Scaled"),
        (
            "ReplacedPart",
            {"method": True},
            10,
            "(an object patch on img_mlp.forward from ReplacedPart.run in probe_pack)",
        ),
        ("TorchHook", {"path": "double_blocks.1.img_mlp"}, 10, "(a hook on img_mlp)"),
        ("TorchHook", {"path": "single_blocks.1.pre_norm"}, 10, "(on pre_norm, whose arithmetic is in the graph)"),
    ],
)
def test_a_patch_inside_the_graph_splits_only_its_own_blocks_and_is_named(warm, patch, inputs, whole, named):
    for job in added_changed_and_removed(warm, "flux", patch, FROZEN, **inputs):
        assert (job.traces, job.run["compiled_calls"], job.run["in_pieces"]) == (0, whole, True)
        assert f"a patch runs inside it {named}" in job.reasons


def test_a_patch_is_not_lost_when_a_pack_has_assigned_its_own_attention(warm):
    chain = FROZEN, ("AssignedAttention", {}), ("AttentionOutputPatch", {})
    job = with_and_without(warm, workflow("flux", *chain, **SMALL))
    assert (job.builds, job.eager) == (0, True)
    assert "attn1_output_patch from AttentionOutputPatch.run" in job.reasons


def test_a_patch_that_the_blocks_do_not_read_keeps_them_compiled(warm):
    job = submit_checked(warm, workflow("flux", compile_node(), ("ContextPatch", {}), **SMALL))
    assert (job.builds, job.compiled) == (0, True)


def test_a_patch_that_overwrites_a_layers_input_takes_effect(warm):
    job = with_and_without(warm, workflow("wan", compile_node(), ("OverwriteLayerInput", {"strength": 3.0}), **SMALL))
    assert (job.builds, job.run["compiled_calls"], job.run["eager_calls"]) == (0, 4, 2)
    assert "a patch on self_attn.q overwrites the layer's input" in job.reasons


@pytest.mark.parametrize(
    "where", [{"block": 0}, {"block": 2}, {"block": 2, "room": 5000}], ids=["the long way", "a lane", "large results"]
)
@pytest.mark.parametrize(
    ("unfit", "words"), [("shape", "where the graph expects"), ("input", "overwrites the layer's")]
)
def test_no_patch_runs_twice_when_a_later_one_makes_the_bucket_fail(warm, unfit, words, where):
    nodes = workflow("wan", compile_node(), ("StatefulAndUnfit", {"unfit": unfit, **where}), **SMALL)
    job = with_and_without(warm, nodes)
    assert (job.builds, words in job.reasons) == (0, True)


def test_an_override_is_not_run_twice_and_its_unfit_result_goes_to_the_call_that_gave_it(warm):
    job = submit_checked(warm, workflow("wan", compile_node(), ("UnfitCrossAttention", {}), **SMALL))
    assert (job.run["compiled_calls"], "attention returned" in job.reasons) == (2, True)


def easy_cache(threshold):
    return "EasyCache", {"reuse_threshold": threshold, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}


@pytest.mark.parametrize("freeze", [False, True])
def test_easycache_added_after_the_warm_up_skips_steps(warm, freeze):
    node = compile_node(freeze_after_warmup=freeze)
    jobs = [submit_checked(warm, workflow("flux", node, easy_cache(limit), steps=8, **SMALL)) for limit in (0.0, 3.0)]
    assert [(job.builds, job.compiled) for job in jobs] == [(0, True)] * 2
    assert 8 * 6 == jobs[0].run["compiled_calls"] > jobs[1].run["compiled_calls"]


def test_thirteen_jobs_that_mix_patches_give_no_wrong_result_and_no_build(warm):
    def patch(name, strength):
        return name, {"strength": strength}

    chains = [
        [],
        [lora("flux")],
        [lora("flux"), patch("AttentionOutputPatch", 0.5)],
        [patch("AttentionOutputPatch", 1.5)],
        [patch("AttentionOutputPatch", 1.5), patch("AttentionOverride", 0.5)],
        [patch("AttentionOverride", 1.5), patch("QueryPatch", 0.5)],
        [patch("QueryPatch", 1.5)],
        [patch("BlockPatch", 0.5), patch("UntraceableWeights", 0.5)],
        [patch("BlockPatch", 1.5), patch("UntraceableWeights", 1.5), lora("flux-other", 0.5)],
        [patch("ModelWrapper", 0.5), easy_cache(3.0)],
        [patch("ReplacedPart", 0.5), patch("StepCache", 1.5)],
        [patch("Stateful", 1.0)],
        [],
    ]
    jobs = [submit_checked(warm, workflow("flux", FROZEN, *chain, **SMALL)) for chain in chains]
    assert sum(job.builds for job in jobs) == 0
    assert [index for index, job in enumerate(jobs) if not job.compiled] == [5, 6, 10]
