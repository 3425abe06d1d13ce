"""A ComfyUI block from its trace to CUDA kernels in a store and back, with Triton's interpreter for a GPU."""

import pytest
from support.outcome import Outcome

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("triton")]
pytest.importorskip("triton")


def test_a_restored_bucket_of_triton_kernels_computes_what_eager_does(comfyui, tmp_path):
    from support.absent_gpu import output_of

    jobs = output_of("triton_flux", tmp_path, comfyui, tmp_path)
    built, restored, again = outcomes = [Outcome(**job["outcome"]) for job in jobs]
    assert [(job.compiled, job.reasons) for job in outcomes] == [(True, "")] * 3
    assert (built.builds, built.run["built"], restored.run["restored"]) == (1, 1, 1)
    assert built.compiler_runs > 5  # ptxas, for each kernel
    assert [(job.builds, job.traces, job.compiler_runs) for job in (restored, again)] == [(0, 0, 0)] * 2
    assert [job["gpus"] for job in jobs] == [[5], [0], [0]]
    for job in jobs:
        assert job["error"] < 1e-5
        assert set(job["index_types"]) == {"i32"}
        assert job["queries_by_token"] == [True]  # so attention's result needs no copy


def test_a_worker_is_asked_for_no_weights_under_dynamic_vram(comfyui, tmp_path):
    from support.absent_gpu import output_of

    found = output_of("paged_sketch", tmp_path, comfyui)
    assert found["sketches"] == [found["inputs"]] * 2
