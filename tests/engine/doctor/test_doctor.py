"""`shape-cache doctor`, and the same check before a build."""

import functools
import json
import logging
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch
from support import ROOT
from support.toys import Compiled

from shape_cache import cli
from shape_cache.doctor import findings as doctor


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    doctor._obstacle.cache_clear()
    doctor.warn_once.cache_clear()
    yield
    doctor._obstacle.cache_clear()


@pytest.fixture
def findings(capsys, store, monkeypatch):
    monkeypatch.setattr(doctor, "trial_failure", functools.cache(doctor.trial_failure))

    def run(*arguments):
        status = cli.main(["doctor", "--json", "--device", "cpu", "--store", str(store), *arguments])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["ok"])
        return {item["subject"]: f"{item['text']}; {item['fix']}" for item in report["findings"] if item["fix"]}

    return run


def test_a_healthy_machine(capsys, warm_store):
    assert cli.main(["doctor", "--device", " CPU", "--store", str(warm_store)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[:-1]] == [
        ["ok", name] for name in ("torch", "compiler", "headers", "build", "store")
    ]
    assert f"{warm_store}, 1 build," in lines[4]
    assert lines[-1] == "Shape Cache is ready for cpu."


def test_a_compiler_that_is_found_but_fails_is_quoted(findings, tmp_path):
    (compiler := tmp_path / "g++").write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*|*.hpp*) echo "fatal error: no omp.h"; exit 1;; esac\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    with torch._inductor.config.patch({"cpp.cxx": (str(compiler),), "cpp_cache_precompile_headers": False}):
        assert "(CppCompileError: C++ compile error: fatal error: no omp.h)" in findings()["build"]


def test_the_store_is_checked_and_not_created(findings, store, tmp_path, monkeypatch):
    assert (findings(), store.exists()) == ({}, False)
    (tmp_path / "file").touch()
    assert "cannot be written" in findings("--store", str(tmp_path / "file" / "store"))["store"]
    full = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert "has only 1 MiB free" in findings()["store"]


def test_a_torch_that_cannot_even_import_the_engine_is_named():
    old = "import torch; torch.__version__ = '2.3.1'; del torch.library.register_fake"
    command = [sys.executable, "-c", f"{old}; from shape_cache.cli import main; raise SystemExit(main(['doctor']))"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "Shape Cache needs torch 2.9 or newer, and this is 2.3.1.\n")


def test_in_a_clone_inside_comfyui_it_checks_comfyuis_store(tmp_path, monkeypatch):
    pack = tmp_path / "custom_nodes" / "shape-cache"
    shutil.copytree(ROOT / "shape_cache", pack / "shape_cache")
    monkeypatch.delenv("SHAPE_CACHE_DIR")
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    command = [sys.executable, "-I", pack / "doctor.py", "--device", "cpu"]  # -I, as the portable Python runs
    for script in ("doctor.py", "command.py"):
        shutil.copy(ROOT / script, pack)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert f"PROBLEM compiler  CXX names {tmp_path / 'missing'}, which is no working C++ compiler" in done.stdout
    assert str(tmp_path / "user" / "__shape_cache") in done.stdout


def test_an_unknown_device_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--device", "gpu"])
    assert "'gpu' is not a device; try cpu, cuda or cuda:1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("system", "command"), [("Linux", "run sudo "), ("Windows", "run winget install "), ("Darwin", "run xcode-select")]
)
def test_no_cpp_compiler(findings, monkeypatch, store, system, command):
    monkeypatch.setattr(doctor, "_system", lambda: system)
    monkeypatch.delenv("CXX", raising=False)
    with torch._inductor.config.patch({"cpp.cxx": (str(store / "missing"),)}):
        assert findings()["compiler"].startswith(f"no C++ compiler was found; {command}")


@pytest.mark.parametrize(("system", "package"), [("Linux", '"triton=='), ("Windows", '"triton-windows==')])
def test_a_gpu_needs_the_triton_of_this_torch_and_no_cpp_compiler(findings, monkeypatch, store, system, package):
    minor = ".".join(pytest.importorskip("triton").__version__.split(".")[:2])
    monkeypatch.setattr(doctor, "_system", lambda: system)
    with torch._inductor.config.patch({"cpp.cxx": (str(store / "missing"),)}):
        assert findings("--device", "cuda").keys() <= {"device", *["headers"] * (system == "Windows")}
    monkeypatch.setitem(sys.modules, "triton", None)
    problem = findings("--device", "cuda")["Triton"]
    assert problem.startswith("Triton is not installed; run ")
    assert f'-m pip install {package}{minor}.*"' in problem


def test_windows_needs_pythons_libs_and_the_very_triton_of_this_torch(findings, monkeypatch):
    monkeypatch.setattr(doctor, "_system", lambda: "Windows")
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "4.1.0")
    found = findings("--device", "cuda")
    assert found["headers"].startswith("Python's library files are missing; copy the folders include and libs")
    assert found["Triton"].startswith("Triton 4.1.0 is not the ")


def test_other_problems(findings, monkeypatch, store):
    assert "torch finds no device cuda:99" in findings("--device", "cuda:99")["device"]
    assert "cannot build for mps devices" in findings("--device", "mps")["device"]
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(store))
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(store))
    monkeypatch.setattr(doctor, "_system", lambda: "Windows")
    assert "copy the folders include and libs" in findings()["headers"]


@pytest.mark.parametrize("cause", ["no C++ compiler", "is older than 2.9"])
def test_a_build_that_cannot_work_is_not_tried_is_logged_once_and_named_in_each_run(store, monkeypatch, caplog, cause):
    monkeypatch.delenv("CXX", raising=False)
    if "older" in cause:
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    with torch._inductor.config.patch({"cpp.cxx": (str(store / "missing"),)} if "compiler" in cause else {}):
        toy = Compiled(store, freeze_after_warmup=True, on_miss="error")
        jobs = [toy(), toy(), toy(2, 9), Compiled(store, dynamic=False)()]
    assert all(job.eager and not job.traces and cause in job.reasons and "; run " in job.reasons for job in jobs)
    (warning,) = (r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("shape_cache", logging.WARNING))
    assert cause in warning
    assert "; run " in warning
