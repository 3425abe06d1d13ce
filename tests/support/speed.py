"""What makes the suite quick. It must be in the environment before Inductor is imported."""

import ctypes.util
import os
import runpy
import shutil

from . import ROOT

_STARTUP = ROOT / "tests" / "support" / "startup"
PYTHON_PATH = os.pathsep.join(map(str, (_STARTUP, ROOT, ROOT / "tests")))  # for a script that uses these helpers
_HAS_CLANG = all(map(shutil.which, ("clang++", "ld.lld")))
USUAL_COMPILER = {"CXX": "g++"} if _HAS_CLANG and shutil.which("g++") else {}  # for the tests that keep it in use
# With its templates and Python.h in the precompiled header, Clang takes 0.3 s for a kernel, where GCC takes 0.8 s.
# It links to torch's smallest library, which leads to the others when the kernel is loaded.
_CLANG = "#+-fpch-instantiate-templates +-include +Python.h +-g0 +-fuse-ld=lld x-ltorch_cpu x-ltorch_python"
# Both skip Inductor's trial of the compiler, which takes ten seconds. The demo's test runs it.
VECTORISED = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "CCC_OVERRIDE_OPTIONS": _CLANG}
SCALAR = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "CCC_OVERRIDE_OPTIONS": f"{_CLANG} +-O0"}  # in a third of the time


def speed_up():
    runpy.run_path(_STARTUP / "sitecustomize.py")
    settings = {
        "OMP_WAIT_POLICY": "passive",  # two workers share the cores, and must not spin on them
        "MKL_NUM_THREADS": "1",  # torch's too, in the processes that the tests start
        "PYTHONPATH": str(_STARTUP),
        **({"CXX": "clang++"} if _HAS_CLANG else {}),
    }
    if allocator := ctypes.util.find_library("jemalloc"):  # with large pages, imports and builds take a sixth less
        settings |= {"LD_PRELOAD": allocator, "MALLOC_CONF": "thp:always,metadata_thp:always,dirty_decay_ms:-1"}
    os.environ.update(settings | os.environ)


def choose_kernels(*, vectorised, server=None):
    """For this process or that server, and for those that it starts."""
    environment = VECTORISED if vectorised else SCALAR
    if server:
        server.request("/probe/kernels", environment)
    else:
        from .probe_pack.state import take_kernels

        take_kernels(environment)
