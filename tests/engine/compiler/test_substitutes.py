"""A host has a function traced in the place of one of its own."""

import sys

import pytest
import torch
from support.toys import Block, Compiled, Toy

from shape_cache.blocks.host import Process
from shape_cache.compiler import Binding, Substitute

pytestmark = pytest.mark.graph_backend


def padded(x):
    return x if x.shape[1] % 2 == 0 else torch.cat([x, x[:, :1]], 1)


def always_padded(module, name, x):
    return x[:, torch.arange((x.shape[1] + 1) // 2 * 2) % x.shape[1]]


class Pads(Block):
    def forward(self, x, context):
        return x + self.mix(x, context) * padded(x).mean()


def substitute(monkeypatch, own=padded):
    monkeypatch.setattr(Process, "substitute", lambda *given: Substitute(always_padded) if given[-1] is own else None)


def test_it_saves_a_build_and_holds_only_while_the_hosts_function_is_there(store, monkeypatch):
    substitute(monkeypatch)
    toy = Compiled(store, Toy(Pads), verify=False)
    assert [(job.builds, job.compiled) for job in (toy(tokens=6), toy(tokens=7))] == [(1, True), (0, True)]
    monkeypatch.setattr(sys.modules[__name__], "padded", lambda x: x * 9)
    assert toy(tokens=7).builds == 1


def test_a_bucket_of_the_hosts_own_function_still_serves(store, monkeypatch):
    assert Compiled(store, Toy(Pads))().builds == 1
    substitute(monkeypatch)
    monkeypatch.setattr(Binding, "all_in", lambda _: [])
    job = Compiled(store, Toy(Pads), freeze_after_warmup=True)()
    assert (job.compiled, job.builds, job.traces) == (True, 0, 2)
