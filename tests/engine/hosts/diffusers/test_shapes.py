"""Sizes, frame counts and guidance that make `torch.compile` build again."""

import gc

import pytest
import torch
from support.pipelines import Paired, animatediff, auraflow, lora_for, stable_diffusion
from support.toys import STATIC, in_new_process
from support.versions import BACKED

SQUARE, WIDE = ({"height": 96, "width": width, "max_sequence_length": 10} for width in (96, 160))
VIDEOS = [(12, 7.5), (16, 7.5), (12, 7.5), (12, 1.0)]  # frames, guidance
SIDES = [192, 64, 256, 128]


def test_auraflow_declares_no_blocks_and_a_wide_image_follows_a_square_one_with_no_build(store):
    pair = Paired(store, auraflow)
    assert not pair.pipe.transformer._repeated_blocks
    square, wide = pair(**SQUARE), pair(**WIDE)
    assert (square.builds, square.compiled, wide.builds, wide.compiled) == (2, True, 0, True)


@pytest.mark.graph_backend
def test_auraflow_as_a_whole_with_duck_shapes_is_built_again_and_names_the_tied_sizes(store):
    pair = Paired(store, auraflow, duck_shape=True, scope="whole")
    square, wide = pair(**SQUARE), pair(**WIDE)
    assert (square.builds, square.compiled, wide.builds, wide.compiled) == (1, True, 1, True), square.reasons
    for words in ("the height of hidden_states", "the width of hidden_states", "tied (duck_shape is on)"):
        assert words in wide.reasons
    # The model scales its LoRAs inside the part that would be the graph.
    weights = lora_for(pair.eager.transformer, "transformer", 2, ("to_q", "to_v"))
    pair.change(lambda pipeline: pipeline.load_lora_weights(dict(weights)))
    loaded, scaled = pair(**WIDE), pair(**WIDE, attention_kwargs={"scale": 0.3})
    assert (loaded.compiled, loaded.builds, scaled.eager, "use set_adapters" in scaled.reasons) == (True, 0, True, True)


def video(pair, frames, guidance):
    frames = torch.rand(1, frames, 3, 48, 80, generator=torch.Generator().manual_seed(frames))
    return pair(video=frames, height=48, width=80, guidance_scale=guidance, strength=1.0)


@pytest.mark.skipif(BACKED, reason="this torch builds batch 1 apart")
def test_animatediff_has_one_warm_up_for_all_frame_counts_and_for_guidance(store):
    pair = Paired(store, animatediff)
    first, *later = (video(pair, *shape) for shape in VIDEOS)
    assert (first.compiled, first.builds) == (True, len(pair.handle.report()["models"][0]["regions"])), first.reasons
    assert [(job.compiled, job.builds) for job in later] == [(True, 0)] * 3


@pytest.mark.graph_backend
def test_animatediff_with_exact_shapes_builds_each_once_and_frozen_runs_a_new_one_eagerly(store):
    pair = Paired(store, animatediff, **STATIC)
    jobs = [video(pair, *shape) for shape in (*VIDEOS[:3], VIDEOS[1])]
    regions = len(pair.handle.report()["models"][0]["regions"])
    assert [(job.compiled, job.builds) for job in jobs] == [(True, regions * new) for new in (1, 1, 0, 0)]
    pair.handle.freeze()
    known, new = video(pair, 16, 7.5), video(pair, 10, 7.5)
    assert (known.compiled, new.eager, new.builds, "the model is frozen" in new.reasons) == (True, True, 0, True)


def picture(pair, side):
    with torch.autocast("cpu", torch.bfloat16):
        return pair(height=side, width=side, num_inference_steps=1, guidance_scale=1.0, bound=2e-2)


def bytes_in_tensors():
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    storages = [tensor.untyped_storage() for tensor in tensors if not torch._is_functional_tensor(tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


@pytest.mark.vectorised
@pytest.mark.parametrize(
    ("settings", "sides", "sizes_built"), [({}, SIDES, 1), (STATIC, [128, 64], 2)], ids=["default", "exact"]
)
def test_stable_diffusion_under_autocast_keeps_its_sizes_live_on_one_copy_of_the_weights(
    store, tmp_path, settings, sides, sizes_built
):
    pair = Paired(store, stable_diffusion, **settings)
    jobs = [picture(pair, sides[0])]
    held = bytes_in_tensors()
    jobs += [picture(pair, side) for side in sides[1:]]
    assert ([job.compiled for job in jobs], sum(job.builds for job in jobs)) == ([True] * len(sides), 3 * sizes_built)
    for side in sorted(sides):
        job = picture(pair, side)
        assert (job.compiled, job.builds, job.traces, job.run["restored"]) == (True, 0, 0, 0)
    assert [bucket["live"] for bucket in pair.handle.report()["models"][0]["buckets"]] == [True] * 3 * sizes_built
    weights = sum(weight.nbytes for weight in pair.pipe.unet.parameters())
    assert bytes_in_tensors() - held < weights / 4
    for pipeline in (pair.pipe, pair.eager):  # a bucket with a copy would not see this
        for weight in pipeline.unet.parameters():
            weight.data.mul_(-0.8)
    assert [picture(pair, side).compiled for side in (64, 128)] == [True] * 2
    script = f"""
        from support.pipelines import Paired, stable_diffusion
        pair = Paired("store", stable_diffusion, **{settings})
        for side in {sorted(sides)}:
            with torch.autocast("cpu", torch.bfloat16):
                job = pair(height=side, width=side, num_inference_steps=1, guidance_scale=1.0, bound=2e-2)
            assert (job.compiled, job.builds, job.compiler_runs) == (True, 0, 0), job
        job.runs = pair.handle.report()["runs"]
        """
    assert sum(run["restored"] for run in in_new_process(script, tmp_path).runs) == 3 * sizes_built
