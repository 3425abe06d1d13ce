"""GGUF weights are unpacked by a bucket for each type, which costs no wait and serves every layer and size."""

import functools

import gguf
import peft
import pytest
import torch
from diffusers.quantizers.gguf import utils
from support import relative_error
from support.pipelines import flux_transformer
from support.probe_pack.packed import random_packed
from support.toys import Compiled

from shape_cache.kernels.gguf import FORMATS, Unpack
from shape_cache.runtime import unpacking

pytestmark = pytest.mark.vectorised
SIZES = {"num_layers": 0, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 32}


@pytest.mark.parametrize("name", FORMATS)
def test_each_type_gives_the_values_that_gguf_and_diffusers_do(name):
    kind, data = gguf.GGMLQuantizationType[name], random_packed(name, 8, 512)
    octets = torch.from_numpy(data).view(-1, FORMATS[name].bytes)
    unpack = functools.partial(Unpack(name), octets, octets.view(torch.float16))
    by_diffusers = utils.dequantize_gguf_tensor(utils.GGUFParameter(torch.from_numpy(data), quant_type=kind))
    assert torch.equal(unpack(torch.float16, torch.bfloat16).view(8, 512), by_diffusers.bfloat16())
    exact = torch.from_numpy(gguf.dequantize(data, kind))
    assert relative_error(unpack(torch.float32, torch.float32).view(8, 512), exact) < 1e-6


def call(toy, tokens=8):
    shapes = {"hidden_states": (1, tokens, 64), "encoder_hidden_states": (1, 4, 32), "pooled_projections": (1, 768)}
    shapes |= {"timestep": (1,), "img_ids": (tokens, 3), "txt_ids": (4, 3)}
    return toy.call(**{name: torch.rand(shape) for name, shape in shapes.items()})


def hits(toy):
    buckets = toy.handle.report()["models"][0]["buckets"]
    return {bucket["region"]: bucket["hits"] for bucket in buckets if "weights" in bucket["region"]}


def packed(store, *types, **settings):
    models = [torch.manual_seed(0) and flux_transformer(SIZES, types=types) for _ in range(2)]
    return Compiled(store, *models, **settings)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    toy = packed(store := tmp_path_factory.mktemp("gguf"), "Q4_K", "Q5_K", "Q6_K")
    job = call(toy)
    assert (job.builds, job.compiled) == (4, True)  # it waits for its block anyway
    return store


def test_all_layers_of_all_sizes_are_unpacked_after_a_restart_and_under_a_lora(built):
    toy = packed(built, "Q4_K", "Q5_K", "Q6_K", freeze_after_warmup=True)
    jobs = [call(toy, 20)]
    for model in (toy.model, toy.eager):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
        model.eval()
    jobs.append(call(toy))
    assert [(job.compiled, job.builds, job.traces, job.reasons) for job in jobs] == [(True, 0, 0, "")] * 2
    assert hits(toy) == {f"{name} weights": 2 * 4 for name in ("Q4_K", "Q5_K", "Q6_K")}


def test_a_frozen_model_builds_for_no_other_type(built):
    job = call(packed(built, "Q4_K", "Q8_0", freeze_after_warmup=True))
    assert (job.compiled, job.builds, job.run["queued_builds"]) == (True, 0, False)
    assert "Q8_0 weights are unpacked uncompiled: the model is frozen" in job.reasons


def test_a_host_that_unpacks_otherwise_has_its_way(built, monkeypatch):
    toy, kind = packed(built, "Q4_K", "Q6_K"), gguf.GGMLQuantizationType
    call(toy)
    before, function = hits(toy), utils.dequantize_functions[kind.Q4_K]
    monkeypatch.setitem(utils.dequantize_functions, kind.Q4_K, lambda *given: function(*given) * 2)
    assert (call(toy).compiled, hits(toy)["Q4_K weights"]) == (True, before["Q4_K weights"])

    monkeypatch.setattr(unpacking, "_agreement", {})  # as after an update of the host, and a restart
    split = utils.split_block_dims
    monkeypatch.setattr(utils, "split_block_dims", lambda blocks, *sizes: split(blocks.flip(0), *sizes))
    assert "Q6_K weights are unpacked uncompiled: their build does not give what the host gives" in call(toy).reasons
