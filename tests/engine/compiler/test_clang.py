import os
import shutil
import subprocess

import pytest
import torch
from torch._inductor import cpp_builder

from shape_cache.compiler.codegen.cpp_settings import portable_cpp


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_a_precompiled_header_outlives_a_new_install_of_the_same_files(tmp_path, monkeypatch):
    monkeypatch.delenv("CCC_OVERRIDE_OPTIONS")
    with portable_cpp():
        flags = [f"-{flag}" for flag in cpp_builder._get_openmp_args("clang++")[0]]

    def compiles(*arguments):
        return subprocess.run(["clang++", *flags, "-c", *arguments], cwd=tmp_path).returncode == 0

    for name, text in {"torch.h": "int one();", "all.h": '#include "torch.h"', "kernel.cpp": "int x = one();"}.items():
        (tmp_path / name).write_text(text)
    assert compiles("-x", "c++-header", "all.h", "-o", "all.h.pch")
    os.utime(tmp_path / "torch.h", (1, 1))
    assert compiles("-include", "all.h", "kernel.cpp")


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_each_install_of_torch_has_its_own_flags_which_name_the_precompiled_header(tmp_path, monkeypatch):
    def flags(installed):
        os.utime(torch.__file__, (installed, installed))
        return cpp_builder._get_openmp_args("clang++")[0]

    (tmp_path / "__init__.py").touch()
    with portable_cpp(), monkeypatch.context() as patch:
        patch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
        assert flags(1) == flags(1) != flags(2)
