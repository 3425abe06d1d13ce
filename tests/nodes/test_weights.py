"""However ComfyUI keeps and patches the weights, the job is compiled, right, and costs no build."""

import pytest
from support import relative_error
from support.workflows import compile_node, lora, submit_checked, with_and_without, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.vectorised]
SMALL = {"size": (64, 64), "tokens": 16}
both_models = pytest.mark.parametrize("model", ["flux", "wan"])


def costs_nothing(job):
    return (job.builds, job.traces, job.compiled, job.reasons) == (0, 0, True, "")


def toggle_loras(server, loader, name, *after, before=True, kind="LoraLoaderModelOnly", bound=1e-4):
    """None, A, none, A, B, and A at half strength, all with one seed."""
    a, b, half = lora(name, 1.0, kind), lora(f"{name}-other", 1.0, kind), lora(name, 0.5, kind)
    latents = []
    for step, chosen in enumerate(([], [a], [], [a], [b], [half])):
        chain = [*chosen, compile_node()] if before else [compile_node(), *chosen]
        nodes = workflow(loader, *chain, *(after if chosen else ()), **SMALL)
        nodes["sampler"]["inputs"].update(seed=0, denoise=1 - next(_UNCACHED))
        job = submit_checked(server, nodes, bound)
        assert costs_nothing(job), (step, job.reasons)
        latents.append(job.latents["save"])
    none, first, none_again, first_again, other, weaker = latents
    assert max(relative_error(none_again, none), relative_error(first_again, first)) < bound
    assert min(relative_error(latent, first) for latent in (none, other, weaker)) > 1e-2


_UNCACHED = (step * 1e-9 for step in range(1, 10_000))  # such a denoise counts as 1, but ComfyUI has not cached it


@pytest.mark.parametrize(("model", "before"), [("flux", True), ("flux", False), ("wan", False)])
@pytest.mark.parametrize("kind", ["LoraLoaderModelOnly", "LoraLoaderBypassModelOnly"])
def test_resident_and_bypass_loras_before_or_after_the_node(warm, model, before, kind):
    toggle_loras(warm, model, model, before=before, kind=kind)


@both_models
def test_loras_on_a_changing_set_of_offloaded_layers(warm, model):
    for name, share in ((model, 0.3), (f"{model}-other", 0.7), (model, 1.0)):
        chain = lora(name), compile_node(), ("Offloaded", {"share": share})
        assert costs_nothing(with_and_without(warm, workflow(model, *chain, **SMALL)))


@both_models
def test_loras_under_dynamic_vram(warm, model):
    toggle_loras(warm, model, model, ("DynamicVRAM", {}))


def test_the_node_does_not_load_the_model_again(warm):
    watch = "Watch", {}
    warm.memory_after_freeing()
    assert costs_nothing(warm.submit(workflow("flux", watch, compile_node(), watch, ("DynamicVRAM", {}), **SMALL)))
    assert warm.request("/probe/memory")["watched"] == 1


def test_a_hook_lora_that_changes_during_sampling(warm):
    results = []
    for strength in (1.0, 0.4):
        nodes = workflow("flux", compile_node(), steps=4, **SMALL)
        hooks = nodes.add("hook", "CreateHookLoraModelOnly", **lora("flux", strength)[1])
        start = nodes.add("start", "CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
        frames = nodes.add("later", "CreateHookKeyframe", strength_mult=0.2, start_percent=0.4, prev_hook_kf=start)
        hooks = nodes.add("scheduled", "SetHookKeyframes", hooks=hooks, hook_kf=frames)
        inputs = {"cond_NEW": ["positive", 0], "strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        nodes["sampler"]["inputs"].update(seed=0, positive=nodes.add("hooked", "ConditioningSetProperties", **inputs))
        results.append(submit_checked(warm, nodes))
    assert all(map(costs_nothing, results))
    assert relative_error(*(job.latents["save"] for job in results)) > 1e-2


@both_models
def test_weight_functions_that_cannot_be_traced(warm, model):
    for strength in (0.5, 1.5):
        chain = compile_node(), ("UntraceableWeights", {"strength": strength})
        assert costs_nothing(with_and_without(warm, workflow(model, *chain, **SMALL)))


@both_models
@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_fp8_weights_that_are_cast_in_each_layer(warm, model, dtype):
    loader = "UNETLoader", {"unet_name": f"{model}.safetensors", "weight_dtype": dtype}
    assert costs_nothing(with_and_without(warm, workflow(loader, lora(model), compile_node(), **SMALL)))


@both_models
def test_comfy_kitchen_tensors_of_mixed_formats(warm, model):
    for chain in ([], [lora(model)], [lora(model), ("Offloaded", {"share": 0.5})]):
        assert costs_nothing(submit_checked(warm, workflow(f"{model}-quantised", compile_node(), *chain, **SMALL)))


@both_models
def test_int8_layers_which_round_their_inputs_too(warm, model):
    """Rounding to 8 bits magnifies the last bit: in eager alone, noise changed by 2e-7 moves Flux's result by 3e-3."""
    for chain in ([], [lora(model)]):
        assert costs_nothing(submit_checked(warm, workflow(f"{model}-int8", compile_node(), *chain, **SMALL), 2e-2))


def test_gguf_of_mixed_types_with_loras(warm):
    if not warm.has_gguf:
        pytest.skip("GGUF was NOT tested: this ComfyUI has no custom_nodes/ComfyUI-GGUF.")
    toggle_loras(warm, ("UnetLoaderGGUF", {"unet_name": "flux.gguf"}), "flux")


def test_gguf_weights_are_unpacked_by_a_bucket_for_each_type_with_any_lora(warm):
    if not warm.has_gguf:
        pytest.skip("GGUF was NOT tested: this ComfyUI has no custom_nodes/ComfyUI-GGUF.")
    loader = "UnetLoaderGGUF", {"unet_name": "flux.gguf"}
    first = submit_checked(warm, workflow(loader, compile_node(), **SMALL))
    warm.wait_for_builds()

    def hits():
        return {b["region"]: b["hits"] for b in warm.buckets(first.run["model_hash"]) if "weights" in b["region"]}

    one, other, dora = lora("flux"), lora("flux-other", 0.5), lora("flux-dora")
    for chain, size in (([], 64), ([one], 96), ([one, other], 128), ([dora], 64)):
        before, nodes = hits(), workflow(loader, *chain, compile_node(), size=(size, 64))
        assert costs_nothing(with_and_without(warm, nodes) if chain else submit_checked(warm, nodes))
        assert [name for name, count in sorted(hits().items()) if count > before[name]] == [
            f"{name} weights" for name in ("Q4_0", "Q5_1", "Q8_0")
        ]
