"""Cancel, memory, threads and other compile nodes."""

import itertools

import pytest
from support.workflows import compile_node, lora, small, submit_checked, waiting_node, workflow

pytestmark = pytest.mark.comfyui
SMALL = {"size": (64, 64)}


def was_cancelled(job):
    return job.error["node_id"] == "sampler" and "exception_message" not in job.error and job.run["state"] == "failed"


@pytest.mark.parametrize(("cancel", "calls"), [("CancelInLayer", 0), ("CancelBetweenBlocks", 1)])
def test_cancel_answers_before_the_next_block(warm, cancel, calls):
    job = warm.submit(workflow("flux", ("Watch", {}), compile_node(), (cancel, {})))
    assert was_cancelled(job)
    assert (job.run["compiled_calls"], job.run["eager_calls"]) == (calls, 0)
    assert not any(replaced for _, modules in warm.request("/probe/state")["models"] for _, _, replaced, _ in modules)
    assert submit_checked(warm, workflow("flux", compile_node())).compiled


def test_cancel_does_not_wait_for_a_build_which_goes_on_and_is_kept(server, tmp_path):
    node = waiting_node(dynamic=False, unbacked=False)
    held = "HeldBuild", {"until": str(tmp_path / "go"), "cancel": True}
    before = set(server.store.glob("*/*.safetensors"))
    try:
        job = server.submit(workflow(small("unknown"), node, held, size=(80, 48)))
    finally:
        (tmp_path / "go").touch()
    assert (was_cancelled(job), job.builds, job.run["compiled_calls"], job.run["eager_calls"]) == (True, 0, 0, 0)
    server.wait_for(lambda: set(server.store.glob("*/*.safetensors")) - before)
    again = submit_checked(server, workflow(small("unknown"), node, size=(80, 48)))
    assert (again.builds, again.compiled) == (0, True)


def test_builds_and_checks_stay_out_of_a_recording_of_allocations(server):
    node = waiting_node(dynamic=False, unbacked=False)
    job = submit_checked(server, workflow(small("unknown"), node, ("RecordedAllocations", {}), steps=3, **SMALL))
    assert (job.builds, job.compiled) == (1, True)


def test_out_of_memory_reaches_comfyui_and_is_not_retried(warm):
    job = warm.submit(workflow("wan", compile_node(), ("OutOfMemory", {"times": 1})))
    assert "This error means you ran out of memory" in job.error["exception_message"]
    assert (job.run["compiled_calls"], job.run["eager_calls"]) == (0, 0)
    assert "Got an OOM, unloading all loaded models" in warm.log
    assert submit_checked(warm, workflow("wan", compile_node())).compiled


def test_threads_build_once_and_each_gets_its_own_result(server):
    chain = ("Watch", {}), waiting_node(duck_shape=True), ("Threads", {})
    first, second = (submit_checked(server, workflow(small("Flux"), *chain, size=(96, 80), steps=4)) for _ in range(2))
    assert [(job.builds, job.run["compiled_calls"], job.run["eager_calls"]) for job in (first, second)] == [
        (2, 3 * 4 * 4, 0),
        (0, 3 * 4 * 4, 0),
    ]
    assert not any(replaced for _, modules in server.request("/probe/state")["models"] for _, _, replaced, _ in modules)


def test_a_multi_gpu_clone_uses_the_same_buckets(warm):
    job = submit_checked(warm, workflow("flux", lora("flux"), compile_node(), ("MultiGPUModel", {}), **SMALL))
    assert (job.builds, job.compiled) == (0, True)


def test_of_two_nodes_in_a_chain_the_last_counts(warm):
    job = submit_checked(warm, workflow("flux", compile_node(dynamic=False), lora("flux"), compile_node()))
    assert (job.run["node_id"], job.builds, job.compiled) == ("model2", 0, True)
    assert job.reasons == "Compile node model0 was skipped: of those in a chain, the last one counts."


@pytest.mark.parametrize("order", [1, -1])
def test_the_stock_compile_node_is_skipped(warm, order):
    nodes = workflow("flux", *[("TorchCompileModel", {"backend": "inductor"}), compile_node()][::order])
    job = warm.submit(nodes)
    assert (job.builds, job.traces, job.compiled) == (0, 0, True)
    assert job.reasons == "Another compile node is in the chain. It was skipped, and can be removed."
    plain = workflow("flux", compile_node())
    plain["sampler"]["inputs"]["seed"] = nodes["sampler"]["inputs"]["seed"]
    assert submit_checked(warm, plain).latents["save"].equal(job.latents["save"])


def test_a_block_that_another_pack_has_compiled_is_left_alone(warm):
    chain = compile_node(), ("CompiledObjects", {"path": "diffusion_model.blocks.1"})
    job = submit_checked(warm, workflow("wan-finetune", *chain, **SMALL))
    assert (job.builds, job.run["compiled_calls"]) == (0, 4)
    assert "Another pack has compiled WanAttentionBlock" in job.reasons


def test_after_unloading_no_model_and_no_weight_is_left(install):
    """On a server of its own, since other tests hand models to torch.compile itself, which keeps them."""
    model = small("unknown")
    with install().running() as server:
        empty = server.memory_after_freeing()
        assert server.submit(workflow(model, ("Watch", {}), waiting_node(), **SMALL)).builds == 1
        hooked = server.submit(workflow(model, compile_node(scope="whole"), ("TorchHook", {"path": "tower"}), **SMALL))
        assert (hooked.error, hooked.eager, "a hook on tower" in hooked.reasons) == (None, True, True)
        held = server.request("/probe/memory")
        freed = server.memory_after_freeing()
    assert held["watched"] == 1
    assert held["weights"] > empty["weights"]
    assert (freed["watched"], freed["weights"], freed["tensor bytes"]) == (0, empty["weights"], empty["tensor bytes"])


def test_200_jobs_of_mixed_shapes_grow_neither_memory_nor_graphs(warm):
    def mixed(count, numbers=itertools.count()):  # noqa: B008 (no two jobs are alike)
        for n in itertools.islice(numbers, count):
            model = ("flux", "wan")[n % 2]
            shape = {"size": (32 + 16 * (n % 5), 32 + 16 * (n % 3)), "batch": 1 + n % 7 // 5, "tokens": 2 + n % 61}
            yield workflow(model, compile_node(), *[lora(model)] * (n % 20 > 17), frames=1 + n % 3, steps=1, **shape)

    def buckets():
        return [bucket["id"] for model in warm.request("/shape_cache/status")["models"] for bucket in model["buckets"]]

    warm.submit_all(mixed(20))
    before, counts, known = warm.memory_after_freeing(), warm.request("/probe/counts"), buckets()
    warm.submit_all(mixed(200))
    after = warm.memory_after_freeing()
    assert [run["eager_calls"] for run in warm.request("/shape_cache/status")["runs"]] == [0] * 200
    assert (warm.request("/probe/counts"), buckets()) == (counts, known)
    assert (after["weights"], after["tensor bytes"]) == (before["weights"], before["tensor bytes"])
    # The report keeps 200 runs, and each region up to 64 shapes that it has looked up.
    assert after["objects"] - before["objects"] < 5000
    assert after["resident bytes"] - before["resident bytes"] < 64 * 2**20
