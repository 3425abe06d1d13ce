"""What makes the suite quick. It must be in the environment before Inductor is imported."""

import os
import runpy
import shutil

import torch

from . import ROOT

_STARTUP = ROOT / "tests" / "support" / "startup"
PYTHON_PATH = os.pathsep.join(map(str, (_STARTUP, ROOT, ROOT / "tests")))  # for a script that uses these helpers
_HAS_CLANG = all(map(shutil.which, ("clang++", "ld.lld")))
# Templates and Python.h go into the precompiled header. The tests' tensors are too small to repay the optimiser.
_CLANG_OPTIONS = "#+-fpch-instantiate-templates +-include +Python.h +-O0 +-g0 +-fuse-ld=lld"
SCALAR = "ATEN_CPU_CAPABILITY"  # while it is set, kernels have no vector instructions and are a fifth quicker to write
USUAL_COMPILER = {"CXX": "g++"} if _HAS_CLANG and shutil.which("g++") else {}  # for the tests that keep it in use


def speed_up():
    runpy.run_path(_STARTUP / "sitecustomize.py")
    torch.backends.cpu.get_cpu_capability()  # which settles it for torch's own kernels in this process
    settings = {
        "OMP_WAIT_POLICY": "passive",  # two workers share the cores, and must not spin on them
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Inductor's trial of the compiler takes ten seconds. The demo's test runs it
        "MKL_NUM_THREADS": "1",  # torch's too, in the processes that the tests start
        "PYTHONPATH": str(_STARTUP),
    }
    if _HAS_CLANG:  # it takes 0.2 s for a kernel, where GCC takes 0.8 s
        settings |= {"CXX": "clang++", "CCC_OVERRIDE_OPTIONS": _CLANG_OPTIONS}
    os.environ.update(settings | os.environ)
