"""The Compile VAE node."""

import pytest
from support import relative_error
from support.versions import batch_like_1
from support.workflows import COMPILE_VAE, bypassed, compile_node, submit_checked, vae_workflow, waiting_node

pytestmark = pytest.mark.comfyui
NODE, WAITING = compile_node(COMPILE_VAE), waiting_node(COMPILE_VAE)


@pytest.fixture(scope="module")
def cold(server):
    return [submit_checked(server, vae_workflow("image", WAITING, encode=encode)) for encode in (False, True)]


def test_one_decode_and_one_encode_cover_all_sizes_batches_and_tilings(server, cold):
    assert [(job.builds, job.run["compiled_calls"], job.run["eager_calls"]) for job in cold] == [(3, 14, 0), (1, 10, 0)]
    assert len(list((server.store / cold[0].run["model_hash"]).glob("*.safetensors"))) == 4
    assert [job.run["sizes"] for job in cold] == [["64x64 (decode)"], ["64x64 (encode)"]]
    frozen = compile_node(COMPILE_VAE, freeze_after_warmup=True)
    for encode in (False, True):
        for edit in ({"size": (104, 72)}, {"batch": batch_like_1(2)}, {"size": (128, 96), "tiled": True}):
            job = submit_checked(server, vae_workflow("image", frozen, encode=encode, **edit))
            assert (job.builds, job.run["frozen"], job.compiled) == (0, True, True), (encode, edit, job.reasons)


def test_a_video_vae_has_its_norms_compiled_for_all_frame_counts(server):
    def job(node=NODE, **edit):
        return submit_checked(server, vae_workflow("video", node, width=4, **edit))

    assert [job(WAITING, frames=3, encode=encode).compiled for encode in (False, True)] == [True, True]
    edits = [{"frames": 1}, {"frames": 5, "size": (72, 40)}, {"frames": 2, "size": (128, 96), "tiled": True}]
    later = [job(encode=encode, **edit) for edit in edits for encode in (False, True)]
    assert [(job.builds, job.compiled) for job in later] == [(0, True)] * 6
    assert [job.run["sizes"] for job in later[2:]] == [
        *(["72x40, 17 frames (decode)"], ["72x40, 17 frames (encode)"]),
        *(["128x96, 5 frames (tiled decode)"], ["128x96, 5 frames (tiled encode)"]),
    ]


def test_a_vae_that_is_no_vae_is_refused_by_name(server):
    job = server.submit(vae_workflow("empty", NODE))
    assert "cannot compile this VAE: it has no model" in job.error["exception_message"]


def test_apply_bypass_apply_leaves_the_loaders_vae_as_it_was(server, cold):
    def job(*chain):
        return server.submit(vae_workflow("image", ("WatchVAE", {}), *chain))

    assert job().runs == []
    state = server.request("/probe/state")
    assert state["holders"]
    for chain in ([NODE], [], [NODE, NODE]):
        done = job(*chain)
        assert [run["eager_calls"] for run in done.runs] == [0] * bool(chain)
        assert server.request("/probe/state") == state
    assert "Compile node vae1 was skipped" in done.reasons


def test_out_of_memory_in_a_block_makes_comfyui_decode_in_tiles(server, cold):
    nodes = vae_workflow("image", NODE, size=(32, 1280))
    nodes["coder"]["class_type"] = "VAEOutOfMemory"
    nodes["coder"]["inputs"]["pixels"] = 4 * 128
    retries = server.log.count("retrying with tiled VAE decoding")
    job = server.submit(nodes)
    assert server.log.count("retrying with tiled VAE decoding") == retries + 1
    assert (job.error, job.builds, job.compiled) == (None, 0, True)
    assert relative_error(job.latents["save"], server.submit(bypassed(nodes)).latents["save"]) < 1e-4
