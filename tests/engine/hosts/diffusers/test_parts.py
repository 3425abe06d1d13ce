"""Which of a pipeline's models are compiled, and a model with real weights."""

import diffusers
import huggingface_hub
import pytest
import torch
from support.pipelines import Paired, wan_with_two_denoisers, with_two_controlnets
from support.versions import BACKED

pytestmark = pytest.mark.xdist_group("test_flux")


def by_model(job):
    return [(run["architecture"], run["compiled_calls"] > 0, run["eager_calls"]) for run in job.runs]


def test_both_denoisers_share_their_buckets_and_a_video_vae_is_compiled_on_request(store):
    pair = Paired(store, wan_with_two_denoisers, vae=True)
    job = pair(height=32, width=48, num_frames=5, guidance_scale=1.0, max_sequence_length=10, output_type="pt")
    assert by_model(job) == [("AutoencoderKLWan", True, 0), ("WanTransformer3DModel", True, 0)], job
    assert (job.runs[-1]["built"], job.runs[-1]["compiled_calls"]) == (1, 4)  # a step for each


def test_the_vae_and_each_controlnet_are_compiled_on_request_only(store):
    call = {"image": [torch.rand(1, 3, 64, 96), torch.rand(1, 3, 64, 96)], "output_type": "pt"}
    assert by_model(Paired(store, with_two_controlnets)(**call)) == [("UNet2DConditionModel", True, 0)]
    pair = Paired(store, with_two_controlnets, vae=True, controlnet=True)
    job = pair(**call)
    assert by_model(job) == [(name, True, 0) for name in ("AutoencoderKL", "ControlNetModel", "UNet2DConditionModel")]
    assert (job.runs[1]["compiled_calls"], job.runs[2]["built"]) == (2 * 2 * 4, 0)  # nets, steps, blocks
    with torch.no_grad():
        pair.pipe.vae.decode(torch.randn(1, 4, 6, 10))
    *_, denoised, decoded = pair.handle.report()["runs"]
    assert (denoised["architecture"], decoded["compiled_calls"]) == (
        "UNet2DConditionModel",
        job.runs[0]["compiled_calls"],
    )


@pytest.mark.vectorised
def test_a_trained_model_gives_the_same_pictures_at_several_batch_sizes(store):
    try:
        folder = huggingface_hub.snapshot_download("google/ddpm-cifar10-32", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached ({type(error).__name__})")
    pair = Paired(store, lambda: diffusers.DDIMPipeline.from_pretrained(folder), call={"output_type": "np"})
    for batch, steps in ((1, 10), (2, 2), (3, 2)):  # differences have ten steps to add up in
        job = pair(batch_size=batch, num_inference_steps=steps)
        assert (job.compiled, job.builds > 0) == (True, batch <= 1 + BACKED), job.reasons
        assert (pair.result.shape, pair.result.std() > 0.05) == ((batch, 32, 32, 3), True)
