"""A compiled pipeline stays a pipeline: all that diffusers does with one goes on working, with the same two buckets."""

import copy
import functools
import gc
import inspect
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from support import relative_error
from support.pipelines import Paired, flux, lora_for, made
from support.probe_pack.counting import counts
from support.toys import NEVER_BUILD
from support.versions import BACKED

import shape_cache
from shape_cache.errors import ShapeCacheError

SMALL = {"height": 64, "width": 64, "max_sequence_length": 12}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """By a worker, as the default settings have it."""
    store = tmp_path_factory.mktemp("flux")
    pair = Paired(store, flux, background=True, freeze_after_warmup=True)
    first = pair(**SMALL, num_images_per_prompt=1)
    assert (first.eager, first.run["frozen"], pair.handle.wait(600)) == (True, False, True)
    second = pair(**SMALL)
    assert (second.compiled, second.run["frozen"], first.builds + second.builds) == (True, True, 0)
    pair.handle.remove()
    return store


@pytest.fixture
def paired(built, store):
    shutil.copytree(built, store)
    pairs = []
    yield lambda **options: pairs.append(Paired(store, flux, **NEVER_BUILD | options)) or pairs[-1]
    for pair in pairs:
        pair.handle.remove()


def served(job):
    return (job.compiled, job.builds, job.reasons) == (True, 0, "")


@pytest.mark.skipif(BACKED, reason="this torch builds batch 1 apart")
def test_a_warm_up_at_one_image_serves_two_and_three_with_no_recompile(paired):
    pair = paired(freeze_after_warmup=False)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (1, 2, 3):
            job = pair(height=64, width=32 * count, max_sequence_length=5 * count, num_images_per_prompt=count)
            assert served(job), job
            assert (len(pair.result), job.traces, job.run["compiled_calls"]) == (count, 0, 8)


def test_it_keeps_its_classes_config_keys_and_signatures_and_can_be_saved_and_moved(paired, tmp_path):
    def facts(pipeline):
        model = pipeline.transformer
        signatures = inspect.signature(pipeline.__call__), inspect.signature(model.forward)
        classes = type(pipeline), [type(module) for module in model.modules()]
        return (
            classes,
            signatures,
            dict(pipeline.config),
            dict(model.config),
            list(model.state_dict()),
            vars(pipeline).keys(),
        )

    pair = paired()
    assert served(pair(**SMALL))
    assert facts(pair.pipe) == facts(pair.eager)
    pair.pipe.save_pretrained(tmp_path / "saved")
    loaded = functools.partial(diffusers.FluxPipeline.from_pretrained, tmp_path / "saved")
    again = Paired(tmp_path / "store", loaded, **NEVER_BUILD)
    job = again(**SMALL)
    assert (served(job), job.run["label"], relative_error(again.result, pair.result) < 1e-5) == (
        True,
        str(tmp_path / "saved"),
        True,
    )
    again.handle.remove()
    pair.change(lambda pipeline: pipeline.to(torch.float64))
    assert pair(**SMALL).eager  # another dtype is another bucket
    pair.change(lambda pipeline: pipeline.to("cpu", torch.float32))
    assert served(pair(**SMALL))


def test_loras_are_loaded_swapped_scaled_fused_and_unloaded_with_no_build(paired):
    pair = paired()
    first = lora_for(pair.eager.transformer, "transformer", 2, ("to_q", "to_v", "proj_mlp"))
    second = lora_for(pair.eager.transformer, "transformer", 4, ("to_k", "to_out.0", "norm1.linear"))
    other = {name: -weight if "lora_B" in name else weight for name, weight in first.items()}
    steps = [
        (lambda pipeline: pipeline.load_lora_weights(dict(first), adapter_name="first"), {}),
        (lambda pipeline: None, {"joint_attention_kwargs": {"scale": 0.3}}),
        (lambda pipeline: pipeline.load_lora_weights(dict(other), adapter_name="first", hotswap=True), {}),
        (lambda pipeline: pipeline.load_lora_weights(dict(second), adapter_name="second"), {}),
        (lambda pipeline: pipeline.set_adapters(["first", "second"], [0.5, 0.7]), {}),
        (lambda pipeline: pipeline.disable_lora(), {}),
        (lambda pipeline: (pipeline.enable_lora(), pipeline.fuse_lora()), {}),
        (lambda pipeline: (pipeline.unfuse_lora(), pipeline.unload_lora_weights()), {}),
    ]
    pair(**SMALL)
    plain = pair.result
    for change, arguments in steps:
        last = pair.result
        pair.change(change)
        job = pair(**SMALL, **arguments)
        assert (served(job), job.traces) == (True, 0), job
        assert relative_error(pair.result, last) > 1e-3
    assert relative_error(pair.result, plain) < 1e-4
    loaded_first = paired(before=lambda pipeline: pipeline.load_lora_weights(dict(second)))
    assert served(loaded_first(**SMALL))


def group_offload(kind, **options):
    return lambda pipeline: pipeline.transformer.enable_group_offload(CPU, CPU, kind, **options)


def attention_cache(pipeline):
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipeline.current_timestep,
    )
    pipeline.transformer.enable_cache(config)


HOOKS = {
    "model offload": (lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"), 16),
    "group offload": (group_offload("block_level", num_blocks_per_group=1), 16),
    "first block cache": (lambda pipeline: pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(1e9)), 7),
    "leaf offload": (group_offload("leaf_level"), None),
    "sequential offload": (lambda pipeline: accelerate.cpu_offload(pipeline.transformer, CPU), None),
    "attention cache": (attention_cache, None),
}


@pytest.mark.parametrize(
    "hook_first", [True, pytest.param(False, marks=pytest.mark.graph_backend)], ids=["hook first", "compile first"]
)
@pytest.mark.parametrize(("hook", "compiled_calls"), HOOKS.values(), ids=HOOKS)
def test_offloading_and_caches_give_eagers_result_in_either_order(paired, hook, compiled_calls, hook_first, request):
    settings = {} if compiled_calls else {"freeze_after_warmup": False}  # those inside a block need its pieces
    pair = paired(before=hook, **settings) if hook_first else paired(**settings)
    if not hook_first:
        pair.change(hook)
    for is_first in (True, False):  # each call of a pipeline puts the hooks for model offload on anew
        job = pair(**SMALL, num_inference_steps=4)
        if compiled_calls:
            assert (job.builds, job.run["compiled_calls"], served(job)) == (0, compiled_calls, True), job.reasons
        else:
            assert (job.compiled, job.run["in_pieces"], is_first or not job.builds) == (True, True, True), job.reasons
            feature = request.node.callspec.id.partition("-")[0]
            assert (feature in job.reasons, "Hook" in job.reasons, "_hook" in job.reasons) == (True, False, False)
    pair.handle.remove()
    assert pair(**SMALL, num_inference_steps=4).runs == []
    assert pair.error == 0


def test_a_reason_names_the_attention_backend_however_it_was_changed(paired):
    pair = paired()
    with attention_backend("_native_math"):
        jobs = [pair(**SMALL)]
    pair.change(lambda pipeline: pipeline.transformer.set_attention_backend("_native_math"))
    try:
        jobs.append(pair(**SMALL))
    finally:
        pair.change(lambda pipeline: pipeline.transformer.set_attention_backend("native"))  # which is the process's too
    for job in jobs:
        assert (job.eager, "fus" in job.reasons) == (True, False)
        assert "the attention backend differs from what it was built with" in job.reasons


def test_weights_on_disk_and_in_fp8_stay_compiled_and_a_cache_can_be_taken_off(paired, tmp_path):
    pair = paired()
    folders = iter([tmp_path / "compiled", tmp_path / "eager"])
    pair.change(
        lambda p: group_offload("block_level", num_blocks_per_group=2, offload_to_disk_path=str(next(folders)))(p)
    )
    assert served(pair(**SMALL))
    pair = paired(before=HOOKS["first block cache"][0])
    pair.change(lambda pipeline: pipeline.transformer.disable_cache())
    assert pair(**SMALL).run["compiled_calls"] == 8
    pair.change(lambda pipeline: pipeline.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    assert pair(**SMALL).compiled


def test_threads_share_a_frozen_pipelines_denoiser(paired):
    pair = paired()

    def request(number):
        batch, tokens = 1 + number % 3 * (not BACKED), 8 + number
        inputs = {
            "hidden_states": torch.randn(batch, tokens, 16),
            "encoder_hidden_states": torch.randn(batch, 5, 32),
            "pooled_projections": torch.randn(batch, 32),
            "timestep": torch.rand(batch),
            "img_ids": torch.rand(tokens, 3),
            "txt_ids": torch.zeros(5, 3),
        }
        with torch.inference_mode():
            return relative_error(*(pipeline.transformer(**inputs).sample for pipeline in (pair.pipe, pair.eager)))

    before = counts()
    with ThreadPoolExecutor(6) as threads:
        assert max(threads.map(request, range(48))) < 1e-4
    runs = pair.handle.report()["runs"]
    assert [(run["frozen"], run["compiled_calls"], run["eager_calls"]) for run in runs] == [(True, 4, 0)] * 48
    assert (counts(), sum(run["restored"] for run in runs)) == (before, 2)


def test_a_pipeline_that_fails_is_a_failed_run_and_a_warm_up_is_one_run(paired):
    pair = paired()
    with pytest.raises(ValueError, match="prompt"):
        pair.pipe()
    results = pair.handle.warm("64x64, 96x64", lambda entry: pair.pipe("a", height=entry.height, width=entry.width))
    assert [(result["covered"], result["built"]) for result in results] == [(True, 0)] * 2
    assert [run["state"] for run in pair.handle.report()["runs"]] == ["failed", "finished"]


def attributes(pipeline):
    return [list(vars(module)) for module in pipeline.transformer.modules()]


def test_nothing_is_left_after_remove_or_the_pipelines_end(built):
    gc.collect()
    method, pipeline, other = diffusers.FluxPipeline.__call__, made(flux), made(flux)
    first, second = shape_cache.compile(pipeline, built), shape_cache.compile(pipeline, built, **NEVER_BUILD)
    for each in (other, copy.deepcopy(pipeline), pipeline):
        each("a", **SMALL, num_inference_steps=1)
    assert (len(first.report()["runs"]), len(second.report()["runs"])) == (0, 1)
    second.remove()
    assert diffusers.FluxPipeline.__call__ is method
    assert attributes(pipeline) == attributes(other)
    shape_cache.compile(other, built, **NEVER_BUILD)
    other("a", **SMALL, num_inference_steps=1)
    weight = weakref.ref(other.transformer.transformer_blocks[0].attn.to_q.weight)
    del other
    gc.collect()
    gc.collect()  # the first ends the pipeline, and so frees its handle
    assert (weight(), diffusers.FluxPipeline.__call__) == (None, method)


def test_what_cannot_be_compiled_is_named(store):
    pipeline = made(flux)
    with pytest.raises(ShapeCacheError, match=r"This FluxPipeline has no ControlNet\. Its models are vae, "):
        shape_cache.compile(pipeline, store, controlnet=True)
    with pytest.raises(shape_cache.SettingError, match="only with a pipeline"):
        shape_cache.compile(pipeline.transformer, store, vae=True)
    pipeline.transformer.compile_repeated_blocks()
    with pytest.raises(ShapeCacheError, match=r"torch\.compile has been applied to the pipeline's transformer"):
        shape_cache.compile(pipeline, store)
