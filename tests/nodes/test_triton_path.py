"""A ComfyUI block from its trace to CUDA kernels in a store and back, with Triton's interpreter for a GPU."""

from pathlib import PureWindowsPath

import pytest
from support.outcome import Outcome

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("triton")]
pytest.importorskip("triton")


@pytest.fixture(scope="module")
def jobs(comfyui, tmp_path_factory):
    """One that builds, and two in another process."""
    from support.absent_gpu import output_of

    folder = tmp_path_factory.mktemp("triton")
    return output_of("triton_flux", folder, comfyui, folder)


def test_a_restored_bucket_of_triton_kernels_computes_what_eager_does(jobs):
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


def test_a_gpu_build_in_the_host_writes_nothing_to_inductors_or_tritons_shared_folder(jobs):
    files = jobs[0]["files"]
    assert {".py", ".cubin"} <= {PureWindowsPath(file).suffix for file in files}
    assert [file for file in files if not file.startswith("shape_cache/build-")] == []


def test_tritons_files_fit_windows_limit_on_paths_under_the_longest_user_name(jobs):
    user = "u" * 20
    inductor = PureWindowsPath(f"C:/Users/{user}/AppData/Local/Temp/torchinductor_{user}")
    paths = [inductor / file for job in jobs for file in job["files"]]
    while_written = [path.parent / "tmp.12345678" / path.name for path in paths]  # as triton-windows does it
    assert max(len(str(path)) for path in while_written) < 260
    # A name that listed a kernel's operations would grow with the model.
    assert max(len(path.stem) for path in paths if path.suffix == ".cubin" and path.name.startswith("triton_")) <= 20


def test_a_worker_is_asked_for_no_weights_under_dynamic_vram(comfyui, tmp_path):
    from support.absent_gpu import output_of

    found = output_of("paged_sketch", tmp_path, comfyui)
    assert found["sketches"] == [found["inputs"]] * 2
