"""How a Triton kernel travels in a bucket. Triton compiles for a GPU with none present; only launching needs one."""

import os
import subprocess
from pathlib import Path

import pytest
from support.probe_pack.counting import counts

from shape_cache.compiler.programs import triton_kernels
from shape_cache.compiler.programs.kernels import StoredKernels

triton = pytest.importorskip("triton")

SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

@triton_heuristics.pointwise(
    size_hints={"x": 65536},
    filename=__file__,
    triton_meta={
        "signature": {"values": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
        "device": DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32),
        "constants": {},
        "configs": [{}],
    },
    inductor_meta={"grid_type": "Grid1D", "kernel_name": "scaled", "autotune_hints": set(), "mutated_arg_names": []},
)
@triton.jit
def scaled(values, xnumel, XBLOCK: tl.constexpr):
    index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(values + index, tl.load(values + index, index < xnumel) * FACTOR, index < xnumel)
"""


@pytest.fixture
def new_install(tmp_path_factory, monkeypatch):
    """Loads the kernel afresh, with empty Inductor and Triton folders."""
    from torch._inductor.codecache import PyCodeCache

    monkeypatch.setattr("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None)

    def load(factor="2.0"):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that Inductor's choice of it is undone afterwards
        monkeypatch.delenv("TRITON_CACHE_DIR")
        return PyCodeCache.load(SOURCE.replace("FACTOR", factor)).scaled

    return load


@pytest.fixture
def compilations(monkeypatch):
    hits = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: hits.append(event["cache_hit"]))
    return lambda: hits.count(False)


def built(kernel):
    """The blob of the kernel's last configuration, as if that had won the tuning."""
    from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key

    kernel.precompile(warm_cache_only=True)
    assert len(kernel.compile_results) > 1
    winner = kernel.compile_results[-1]
    del os.environ["TRITON_CACHE_DIR"]  # as in a process whose kernels were compiled by Inductor's workers
    return winner, triton_kernels.pack(kernel, winner.config, triton_hash_to_path_key(winner.kernel.hash))


def test_a_stored_kernel_comes_back_with_one_configuration_and_no_compilation(new_install, compilations):
    winner, blob = built(new_install())
    before = compilations()
    assert before > 0
    kernel = new_install()
    triton_kernels.adopt(kernel, blob)
    (restored,) = kernel.compile_results
    assert compilations() == before
    assert restored.kernel.hash == winner.kernel.hash
    assert restored.config.all_kwargs() == winner.config.all_kwargs()


def test_a_kernel_comes_back_in_a_process_that_has_another_ptxas(new_install, compilations, monkeypatch):
    winner, blob = built(new_install())
    before, binary = compilations(), Path(winner.kernel.cubin_path).read_bytes()
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas_version", lambda *_: "another release")
    kernel = new_install()
    triton_kernels.adopt(kernel, blob)
    (restored,) = kernel.compile_results
    assert restored.kernel.hash != winner.kernel.hash
    assert (compilations(), Path(restored.kernel.cubin_path).read_bytes()) == (before, binary)


def test_a_restore_takes_nothing_from_a_damaged_folder(new_install, compilations):
    from torch._inductor.codecache import PyCodeCache

    winner, blob = built(new_install())
    before, binary = compilations(), Path(winner.kernel.cubin_path).read_bytes()
    for path in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.*"):
        os.truncate(path, path.stat().st_size // 2)
    PyCodeCache.cache_clear()
    kernel = triton_kernels.module_of(SOURCE.replace("FACTOR", "2.0")).scaled
    triton_kernels.adopt(kernel, blob)
    assert (compilations(), Path(kernel.compile_results[0].kernel.cubin_path).read_bytes()) == (before, binary)


def test_a_kernel_that_triton_would_compile_is_refused_and_can_still_be_built(new_install, compilations):
    _, blob = built(new_install())
    before = compilations()
    other = new_install("3.0")
    with pytest.raises(LookupError, match="would have to be built"):
        triton_kernels.adopt(other, blob)
    assert compilations() == before
    built(other)
    assert compilations() > before


def test_a_triton_that_is_told_to_ignore_its_cache_compiles_nothing_in_a_restore(new_install, compilations):
    _, blob = built(new_install())
    before = compilations()
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        with pytest.raises(LookupError, match="Triton does not accept"):
            triton_kernels.adopt(new_install(), blob)
    assert compilations() == before


def test_a_restore_mends_tritons_driver_library_but_leaves_one_that_windows_has_loaded(tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError(13, "Access is denied", str(target))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    library = tmp_path / "KEY" / "cuda_utils.pyd"
    for content in (b"cut sh", b"of one worker"):
        StoredKernels({"triton/driver": b"KEY/cuda_utils.pyd\n" + content})
        assert library.read_bytes() == content
    monkeypatch.setattr(os, "replace", refuse)
    StoredKernels({"triton/driver": b"KEY/cuda_utils.pyd\nof another worker"})
    assert [(path, path.read_bytes()) for path in library.parent.iterdir()] == [(library, b"of one worker")]


def test_asking_ptxas_for_its_version_does_not_count_as_compiling(new_install):
    kernel, before = new_install(), counts()["compiler_runs"]
    subprocess.run([triton.knobs.nvidia.ptxas.path, "--version"], check=True, capture_output=True)
    assert counts()["compiler_runs"] == before
    built(kernel)
    assert counts()["compiler_runs"] == before + len(kernel.compile_results)
