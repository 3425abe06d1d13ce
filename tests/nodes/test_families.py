"""One warm-up job covers every later size, batch, guidance, prompt length and frame count, in every family."""

import pytest
from support.versions import BACKED, batch_like_1
from support.workflows import compile_node, family_jobs, small, submit_checked, waiting_node, with_and_without, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.vectorised]
REGIONS = {
    "SD1.5 of one width": 3,
    "SDXL of one width": 3,
    "SD3": 2,
    "Flux": 2,
    "Flux.2": 2,
    "AuraFlow": 2,
    "Wan": 1,
    "LTXV": 1,
    "HunyuanVideo": 3,
    "Qwen-Image": 1,
    "Lumina": 2,
    "Z-Image": 2,
    "unknown": 1,
}


@pytest.mark.parametrize("family", REGIONS)
def test_one_warm_up_job_covers_all_later_ones(server, family):
    settings = {"max_graphs": 1 + BACKED}  # which counts for each width of a UNet's residual blocks
    first, *later = (submit_checked(server, nodes) for nodes in family_jobs(family, settings))
    assert (first.builds, first.traces, first.compiled, first.reasons) == (REGIONS[family], REGIONS[family], True, "")
    if BACKED:
        larger_batch = later.pop(1)
        assert (larger_batch.builds, larger_batch.compiled) == (REGIONS[family], True)
    assert [(job.builds, job.traces, job.compiled, job.reasons) for job in later] == [(0, 0, True, "")] * len(later)
    model = next(
        m for m in server.request("/shape_cache/status")["models"] if m["model_hash"] == first.run["model_hash"]
    )
    assert first.run["compiled_calls"] == 2 * sum(region["blocks"] for region in model["regions"])
    scale, frames = {"Flux.2": (16, ""), "LTXV": (32, ", 9 frames")}.get(family, (8, ""))
    frames = ", 5 frames" if family in ("Wan", "HunyuanVideo") else frames
    assert first.run["summary"].startswith("compiled, after"), first.run["chosen_share"]
    assert first.run["sizes"] == [f"{16 * scale}x{16 * scale}{frames}"]
    size = "any size and frame count" if frames else "any size"
    batches = ("batch 1", "batch 2 or more") if BACKED else ("any batch",)
    covers = {bucket["covers"] for bucket in server.buckets(first.run["model_hash"])}
    assert {f"{size}, {batch}" for batch in batches} <= covers, covers


@pytest.mark.parametrize(
    "what",
    [
        *("a layer's hook", "a norm's data", "a block", "a block's hook", "a block's forward"),
        *("a block's setting", "a block's class"),
    ],
)
def test_what_is_replaced_inside_a_chain_of_blocks_takes_effect(server, what):
    model, job = small("SDXL of one width"), {"size": (64, 64), "steps": 6}
    assert server.submit(workflow(model, waiting_node(), size=(64, 64), steps=1)).compiled
    frozen = compile_node(freeze_after_warmup=True, warmup_runs=0)
    done = with_and_without(server, workflow(model, frozen, ("ReplacedInAStack", {"what": what}), **job), 2e-5, 1e-4)
    assert done.run["compiled_calls"] + done.run["eager_calls"] == 6 * 87
    assert done.run["compiled_calls"] > 4 * 87


def test_a_warm_up_at_batch_3_and_one_frame_covers_smaller_batches_and_more_frames(server):
    model = small("Wan", dtype="float16")  # which has no bucket yet
    edits = ({"batch": 3, "frames": 1}, {"batch": 2, "frames": 3}, {"batch": 1, "frames": 5})
    jobs = [submit_checked(server, workflow(model, waiting_node(), size=(96, 80), **edit), 2e-3) for edit in edits]
    assert [(job.builds, job.compiled) for job in jobs] == [(1, True), (0, True), (BACKED, True)]


@pytest.mark.parametrize(("family", "dtype", "bound"), [("Flux", "bfloat16", 2e-2), ("LTXV", "float16", 2e-3)])
def test_16_bits_pass_verification_and_stay_within_their_bound(server, family, dtype, bound):
    for edit in ({}, {"batch": batch_like_1(2), "tokens": 77}):
        job = submit_checked(server, workflow(small(family, dtype=dtype), waiting_node(), size=(96, 80), **edit), bound)
        assert job.compiled
        assert "retired" not in job.reasons


@pytest.mark.parametrize("family", ["Lumina", "one-level UNet"])
@pytest.mark.parametrize(
    "keeping", [(), (("Offloaded", {}),), (("DynamicVRAM", {}),)], ids=["resident", "off", "paged"]
)
def test_norms_whose_arithmetic_is_in_the_graph_follow_their_live_weights(server, family, keeping):
    submit_checked(server, workflow(small(family), waiting_node(), size=(64, 64)))
    for strength in (0.3, 0.6):
        chain = ("NormDifference", {"strength": strength}), compile_node(), *keeping
        job = with_and_without(server, workflow(small(family), *chain, size=(64, 64)))
        assert (job.builds, job.compiled) == (0, True)
