"""What makes the suite quick. It must be in the environment before Inductor is imported."""

import os
import runpy
import shutil

from . import ROOT

_STARTUP = ROOT / "tests" / "support" / "startup"
PYTHON_PATH = os.pathsep.join(map(str, (_STARTUP, ROOT, ROOT / "tests")))  # for a script that uses these helpers
_HAS_CLANG = all(map(shutil.which, ("clang++", "ld.lld")))
USUAL_COMPILER = {"CXX": "g++"} if _HAS_CLANG and shutil.which("g++") else {}  # for the tests that keep it in use


def speed_up():
    runpy.run_path(_STARTUP / "sitecustomize.py")
    settings = {
        "OMP_WAIT_POLICY": "passive",  # two workers share the cores, and must not spin on them
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Inductor's trial of the compiler takes ten seconds. The demo's test runs it
        "MKL_NUM_THREADS": "1",  # torch's too, in the processes that the tests start
        "PYTHONPATH": str(_STARTUP),
    }
    if _HAS_CLANG:  # with its templates in the precompiled header it takes 0.3 s for a kernel, where GCC takes 0.8 s
        settings |= {"CXX": "clang++", "CCC_OVERRIDE_OPTIONS": "#+-fpch-instantiate-templates +-fuse-ld=lld"}
    os.environ.update(settings | os.environ)
