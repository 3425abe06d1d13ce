"""Stands in for Inductor where a test is about what is built when: its program runs the traced graph itself.

Tracing, coverage, bindings and the store are the real ones. Its buckets serve only in the process that made them.
"""

import copy

from torch import fx

from shape_cache.compiler import Program

from .probe_pack.counting import other_builds

_SOURCE = """
from support.probe_pack.counting import other_builds
async_compile = None
def call(args):
    return other_builds[{}](*args)
"""


def build(graph, *_, **__):
    other_builds.append(fx.GraphModule(graph, copy.deepcopy(graph.graph)))
    return Program.built(_SOURCE.format(len(other_builds) - 1), {})
