"""A second server, with a copy of the store and no compiler. Most tests here make a bucket's first use."""

import shutil

import pytest
from support.workflows import compile_node, lora, small, submit_checked, waiting_node, workflow

pytestmark = pytest.mark.comfyui
SMALL = {"size": (64, 64)}
PREFETCH = "DynamicVRAM", {"prefetch": True}


def quantised(**settings):
    """With a policy and a size for which no other model has built."""
    node = waiting_node(dynamic=False, unbacked=False, **settings)
    return workflow("wan-quantised", node, ("DynamicVRAM", {}), size=(80, 48))


@pytest.fixture(scope="module")
def built_quantised(server):
    return submit_checked(server, quantised())


@pytest.fixture(scope="class")
def second(install, server, cold_jobs, built_quantised):
    second = install()
    for job in cold_jobs.values():
        shutil.copytree(server.store / job.run["model_hash"], second.store / job.run["model_hash"])
    with second.running(CXX=str(second.folder / "no-compiler")):
        yield second


class TestResident:
    def test_verification_calls_no_patch_and_keeps_the_random_state(self, second):
        job = submit_checked(second, workflow("flux", compile_node(), ("Stateful", {}), **SMALL))
        assert (job.compiled, job.reasons) == (True, "")
        model = next(
            m for m in second.request("/shape_cache/status")["models"] if m["model_hash"] == job.run["model_hash"]
        )
        assert [bucket["verified"] for bucket in model["buckets"] if bucket["live"]] == [True, True]

    def test_a_bucket_built_on_quantised_paged_weights_is_stored(self, second, built_quantised):
        job = submit_checked(second, quantised(freeze_after_warmup=True))
        assert (built_quantised.builds, job.builds, job.run["restored"], job.compiled) == (1, 0, 1, True)

    def test_out_of_memory_in_the_check_leaves_the_bucket_unverified_for_one_job(self, second):
        job = second.submit(workflow("wan", compile_node(), ("OutOfMemory", {"times": 1}), **SMALL))
        assert (job.error, job.compiled) == (None, True)
        assert "ran unverified: there was no memory for the comparison" in job.reasons
        again = submit_checked(second, workflow("wan", compile_node(), **SMALL))
        assert (again.compiled, again.reasons) == (True, "")

    def test_layers_that_round_their_inputs_do_not_fail_the_check(self, second):
        job = submit_checked(second, workflow("wan-int8", compile_node(), batch=2, **SMALL), 2e-2)
        assert (job.builds, job.compiled, job.reasons) == (0, True, "")

    def test_a_missing_compiler_is_logged_once_and_named_in_every_run(self, second):
        jobs = [submit_checked(second, workflow(small("Qwen-Image"), waiting_node(), **SMALL)) for _ in range(2)]
        for job in jobs:
            assert (job.eager, job.traces) == (True, 0)
            assert "no-compiler, which is no working C++ compiler; correct CXX, or unset it and run " in job.reasons
        assert second.log.count("Shape Cache cannot build") == 1


class TestDynamicVRAM:
    def test_the_check_does_not_change_the_picture_of_fp8_with_a_lora(self, second):
        """Such a layer computes with other weights in the call that pages it in, which must stay the job's call."""
        loader = "UNETLoader", {"unet_name": "flux.safetensors", "weight_dtype": "fp8_e5m2"}
        chain = lora("flux"), compile_node(), ("DynamicVRAM", {"evict": False})
        first = submit_checked(second, workflow(loader, *chain, **SMALL))
        assert (first.run["restored"], first.compiled, first.reasons) == (2, True, "")
        assert submit_checked(second, workflow(loader, *chain, **SMALL)).compiled

    def test_the_check_does_not_add_a_lora_to_a_prefetched_layer_again(self, second):
        job = submit_checked(second, workflow("wan", lora("wan"), compile_node(), PREFETCH, **SMALL))
        assert (job.run["restored"], job.compiled, job.reasons) == (1, True, "")

    def test_a_prefetched_block_that_fails_half_way_ends_with_eagers_result(self, second):
        unfit = "StatefulAndUnfit", {"unfit": "shape", "block": 1}
        job = submit_checked(second, workflow("wan", lora("wan"), compile_node(), unfit, PREFETCH, **SMALL))
        assert (job.run["compiled_calls"], "where the graph expects" in job.reasons) == (1, True)
