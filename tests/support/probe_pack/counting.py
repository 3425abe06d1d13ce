"""Counts work at Inductor and at the compiler, with no help from Shape Cache."""

import re
import subprocess
import sys
from pathlib import Path

_COMPILER = re.compile(r"(g\+\+|gcc|c\+\+|cc|clang(\+\+)?|cl|ptxas)(-\d+)?(\.exe)?")
_launches = []
other_builds = []  # the graphs of `graph_backend`


def _asks_ptxas_version(command):
    return Path(command[0]).stem == "ptxas" and list(command[1:]) == ["--version"]


def _counting(process, args, *others, **options):
    """Not an audit hook, which Python would call for each `id()` too, and so slow down all that is measured."""
    command = args.split() if isinstance(args, str) else [args] if isinstance(args, Path) else args
    # Triton asks ptxas for its version in order to look a kernel up, so in a restore too.
    if _COMPILER.fullmatch(Path(command[0]).name) and not _asks_ptxas_version(command):
        _launches.append(command[0])
    _start(process, args, *others, **options)


_start, subprocess.Popen.__init__ = subprocess.Popen.__init__, _counting


def counts():
    """Graphs that Inductor generated code for, graphs that Dynamo traced, and compiler processes started."""
    # Read, never imported: an import would do a part of a restore's work ahead of it.
    timings = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return {
        "builds": len(timings.get("GraphLowering.codegen", ())) + len(other_builds),
        "traces": len(timings.get("_compile.compile_inner", ())),
        "compiler_runs": len(_launches),
    }
