"""The networks whose builds take too long for the main suite, through a server and Inductor."""

import json

import pytest
from support.workflows import Graph, compile_node, kjnode, seeds, submit_checked, swap_node, waiting_node

pytestmark = [pytest.mark.comfyui, pytest.mark.vectorised]
LATER = [2, 16, 20, 4, 18, 3.0]  # batch, height, width, frames, tokens and guidance
LTX = "LTXAVModel", "LTX-2 from an image"


def network(name, workflow, *chain, job=()):
    nodes = Graph()
    model = nodes.chain("model", "model", nodes.add("loader", "LoadNetwork", name=name), chain)
    inputs = {"name": name, "workflow": workflow, "job": json.dumps(job), "nonce": next(seeds)}
    result = nodes.add("sampler", "SampleNetwork", model=model, **inputs)
    nodes.add("save", "SaveLatent", samples=result, filename_prefix="latent")
    return nodes


@pytest.mark.parametrize(
    ("name", "workflow"),
    [
        LTX,
        ("MiniMaxH3Model", "MiniMax H3 from a start frame"),
        ("QwenImageTransformer2DModel", "Qwen-Image-Edit 2511"),
        ("Anima", "Anima"),
        ("SingleStreamDiT", "Krea 2"),
        ("NextDiT, 3", "Z-Image Omni"),
        ("HiDreamImageTransformer2DModel", "HiDream-I1"),
    ],
)
def test_one_warm_up_covers_another_size_batch_and_guidance(server, name, workflow):
    first = submit_checked(server, network(name, workflow, waiting_node()))
    later = submit_checked(server, network(name, workflow, compile_node(), job=LATER))
    assert (first.compiled, first.builds > 0, later.compiled, later.builds) == (True, True, True, 0), later.reasons
    assert later.run["compiled_share"] > 0.95


def tuner(scale):
    scales = dict.fromkeys(("video_scale", "audio_scale", "audio_to_video_scale", "video_to_audio_scale"), scale)
    return kjnode("LTX2AttentionTunerPatch", blocks="", triton_kernels=False, **scales)


def chunks(count):
    return kjnode("LTXVChunkFeedForward", chunks=count, dim_threshold=4)


@pytest.mark.parametrize(("node", "values"), [(chunks, (2, 3)), (tuner, (0.5, 1.5))])
def test_kjnodes_on_ltx_2(server, kjnodes, node, values):
    first = submit_checked(server, network(*LTX, node(values[0]), waiting_node()))
    later = submit_checked(server, network(*LTX, node(values[1]), compile_node(), job=LATER))
    assert (first.compiled, later.compiled, later.builds) == (True, True, 0), later.reasons
    assert "in ComfyUI-KJNodes" in later.reasons
    assert submit_checked(server, network(*LTX, waiting_node())).compiled  # the Tuner leaves a method behind


@pytest.mark.parametrize(
    ("node", "name", "workflow"),
    [("BlockSwap", "WanModel", "Wan 2.1"), ("BlockSwapLTX", *LTX), ("BlockSwapKrea2", "SingleStreamDiT", "Krea 2")],
)
def test_a_worker_builds_under_block_swap(install, node, name, workflow):
    """Krea 2's swap is a hook on a block's first part and on its last."""
    with install().running() as server:

        def job(count, **options):
            swap = swap_node(server, "ComfyUI-JITBlockSwap", node, blocks_to_swap=count, pin_memory=False)
            return submit_checked(server, network(name, workflow, swap, compile_node(background=True), **options))

        assert job(9).eager
        server.wait_for_builds()
        later = job(8, job=LATER)
        assert (later.compiled, later.run["in_pieces"]) == (True, node == "BlockSwapKrea2"), later.reasons
        assert server.request("/probe/counts")["builds"] == 0
