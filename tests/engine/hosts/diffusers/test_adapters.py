"""What a pipeline ran earlier, and how strong an adapter is, do not decide what is compiled."""

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0, IPAdapterAttnProcessor2_0
from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection
from support import relative_error
from support.pipelines import WIDTH, Paired, stable_diffusion

SMALL = {"height": 64, "width": 64}


def with_ip_adapter():
    pipeline = stable_diffusion()
    unet = pipeline.unet
    processors = {
        name: IPAdapterAttnProcessor2_0(WIDTH, WIDTH) if "attn2" in name else AttnProcessor2_0()
        for name in unet.attn_processors
    }
    unet.set_attn_processor(processors)
    unet.encoder_hid_proj = MultiIPAdapterImageProjection([ImageProjection(WIDTH, WIDTH, 4)])
    unet.register_to_config(encoder_hid_dim_type="ip_image_proj")
    return pipeline


def test_no_scale_of_an_ip_adapter_costs_a_build(store):
    pair, image = Paired(store, with_ip_adapter), [torch.randn(2, 1, WIDTH)]
    jobs, results = [], set()
    for scale in (1.0, 0.2, 0.35, 0.5, 0.65, 0.8, 2):
        pair.change(lambda pipeline, scale=scale: pipeline.set_ip_adapter_scale(scale))
        jobs.append(pair(**SMALL, ip_adapter_image_embeds=image))
        results.add(float(pair.result.sum()))
    assert ([(job.run["compiled_calls"], job.builds) for job in jobs[1:]], len(results)) == ([(12, 0)] * 6, 7)
    assert not any("BasicTransformerBlock" in job.reasons for job in jobs)


class Untraceable(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        torch._dynamo.graph_break()
        return super().__call__(*args, **kwargs)


def with_pag():
    return diffusers.StableDiffusionPAGPipeline(**stable_diffusion().components, requires_safety_checker=False)


@pytest.mark.graph_backend
def test_pag_compiles_after_a_plain_call_and_after_an_untraceable_processor(store):
    pair = Paired(store, with_pag)
    assert pair(**SMALL, pag_scale=0.0).compiled
    pair.change(lambda pipeline: pipeline.unet.set_attn_processor(Untraceable()))
    job = pair(**SMALL, pag_scale=0.0)
    assert (job.compiled, job.run["in_pieces"], "torch cannot trace it" in job.reasons) == (True, True, True)
    pair.change(lambda pipeline: pipeline.unet.set_attn_processor(AttnProcessor2_0()))
    guided, again = pair(**SMALL, pag_scale=3.0), pair(**SMALL, pag_scale=3.0)
    assert [(job.compiled, job.builds) for job in (guided, again)] == [(True, 1), (True, 0)], guided.reasons


def test_a_replacement_of_torchs_attention_is_called_live_by_a_workers_build(store, monkeypatch):
    def replace(gain):
        attend = torch.compiler.disable(lambda *args, **kwargs: original(*args, **kwargs) * gain)
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)

    original, results = torch.nn.functional.scaled_dot_product_attention, []
    replace(2)
    pair = Paired(store, stable_diffusion, background=True)
    assert (pair(height=64, width=64).eager, pair.handle.wait()) == (True, True)
    for gain in (2, 30):
        replace(gain)
        job = pair(height=64, width=96)
        assert (job.compiled, job.builds, job.traces, job.reasons) == (True, 0, 0, "")
        results.append(pair.result)
    assert relative_error(*results) > 1e-3
