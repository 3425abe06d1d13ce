"""Patches in a UNet's blocks, ControlNet residuals, and the Compile ControlNet node."""

import pytest
from support import relative_error
from support.versions import BACKED
from support.workflows import (
    COMPILE_CONTROLNET,
    bypassed,
    compile_node,
    small,
    submit_checked,
    waiting_node,
    with_and_without,
    with_controlnets,
    workflow,
)

pytestmark = pytest.mark.comfyui
UNET = "one-level UNet"
SMALL = {"size": (64, 64)}
CONTROL = waiting_node(COMPILE_CONTROLNET)


@pytest.fixture(scope="module")
def unet(server):
    for batch in range(1, 2 + BACKED):
        assert submit_checked(server, workflow(small(UNET), waiting_node(), batch=batch, **SMALL)).compiled
    return server


def test_replaced_attention_stays_compiled(unet):
    for strength in (0.5, 1.5):
        chain = compile_node(), ("ReplacedAttention", {"strength": strength})
        job = with_and_without(unet, workflow(small(UNET), *chain, cfg=3.0, **SMALL))
        assert (job.builds, job.traces, job.compiled) == (0, 0, True)


@pytest.mark.parametrize(
    "guidance",
    [("PerturbedAttentionGuidance", {"scale": 3.0}), ("SelfAttentionGuidance", {"scale": 3.0, "blur_sigma": 2.0})],
)
def test_the_stock_attention_guidance_nodes_stay_compiled(unet, guidance):
    chain = compile_node(), guidance
    job = with_and_without(unet, workflow(small(UNET), *chain, cfg=3.0, **SMALL))
    assert (job.builds, job.compiled) == (0, True)


@pytest.mark.parametrize("what", ["class", "function"])
def test_a_packs_own_attention_gets_the_blocks_real_place(unet, what):
    job = with_and_without(unet, workflow(small(UNET), waiting_node(), ("AttentionByPlace", {"what": what}), **SMALL))
    assert (job.compiled, job.reasons.endswith("a patch runs inside it (a replaced attention).")) == (True, True)


def controlled(family, *chains, model=(), strength=0.8, **options):
    nodes = workflow(small(family), *model, **SMALL | options)
    nodes["sampler"]["inputs"]["seed"] = 0
    return with_controlnets(nodes, family, *chains, strength=strength)


@pytest.mark.parametrize("family", [UNET, "Flux"])
def test_residuals_reach_a_compiled_model_when_added_changed_and_removed(server, family):
    submit_checked(server, workflow(small(family), waiting_node(), **SMALL))
    cases = [([[]], 0.8), ([[]], 0.3), ([[], []], 0.3), ([], 0.0)]
    jobs = [submit_checked(server, controlled(family, *nets, model=[compile_node()], strength=s)) for nets, s in cases]
    assert [(job.builds, job.compiled) for job in jobs] == [(0, True)] * 4
    latents = [job.latents["save"] for job in jobs]
    assert min(map(relative_error, latents, latents[1:])) > 1e-2


@pytest.mark.parametrize(("family", "regions"), [(UNET, 2), ("Flux", 1)])
def test_two_chained_controlnets_share_buckets_for_all_sizes_and_both_apply(server, family, regions):
    one = submit_checked(server, controlled(family, [CONTROL], strength=0.7))
    assert (one.builds, one.compiled, one.reasons) == (regions, True, "")
    assert len(list((server.store / one.run["model_hash"]).glob("*.safetensors"))) == regions
    if BACKED:
        assert submit_checked(server, controlled(family, [CONTROL], batch=2)).builds == regions
    frozen = compile_node(COMPILE_CONTROLNET, freeze_after_warmup=True)
    two = submit_checked(server, controlled(family, [CONTROL], [frozen], strength=0.7))
    assert relative_error(two.latents["save"], one.latents["save"]) > 1e-2
    other = submit_checked(server, controlled(family, [CONTROL], [frozen], size=(112, 80), batch=2, cfg=3.0, tokens=9))
    assert [run["sizes"] for run in other.runs] == [["112x80, batch 4"]] * 2  # guidance included
    for job in (two, other):
        assert job.builds == 0
        assert sorted(
            (run["node_id"], run["frozen"], run["compiled_calls"], run["eager_calls"]) for run in job.runs
        ) == [
            ("control0-0", False, one.run["compiled_calls"], 0),
            ("control1-0", True, one.run["compiled_calls"], 0),
        ]


def test_a_multi_gpu_copy_of_a_controlnet_is_compiled(server):
    assert submit_checked(server, controlled(UNET, [CONTROL, ("MultiGPUControlNet", {})])).compiled


def test_a_t2i_adapter_passes_through_with_a_warning(server):
    nodes = controlled(UNET, [CONTROL])
    nodes["control0"] = {"class_type": "Adapter", "inputs": {}}
    assert submit_checked(server, nodes).runs == []
    assert "node control0-0 cannot compile a T2IAdapter, which runs as it is" in server.log


def test_the_loaders_controlnet_is_not_changed(server):
    nodes = controlled(UNET, [("WatchControlNet", {}), CONTROL, CONTROL], strength=0.6)
    before = server.submit(bypassed(nodes))
    state = server.request("/probe/state")
    job = server.submit(nodes)
    assert (job.compiled, job.run["node_id"]) == (True, "control0-2")
    assert "Compile node control0-1 was skipped" in job.reasons
    assert server.request("/probe/state") == state
    assert state["holders"]
    nodes["sampler"]["inputs"]["denoise"] = 0.99995
    after = server.submit(bypassed(nodes))
    assert (after.runs, relative_error(after.latents["save"], before.latents["save"])) == ([], 0)
