"""A block's effects happen once, as in eager, and other threads notice nothing of a build or a check."""

import random
import threading
import time

import numpy
import pytest
import torch
from support import relative_error
from support.outcome import Outcome
from support.toys import Block, Compiled, Overwrites, Plain, Toy, spoil, toy_inputs
from torch import nn

from shape_cache.compiler import LateFailure, isolation


class DrawsInPython(Block):
    def forward(self, x, context):
        y = self.mix(x, context)
        return y + y * 1e-3 * random.random()


class DrawsInTorch(Plain):
    def forward(self, x, context):
        return self.first(torch.rand_like(x))


class DropsOut(Block):
    def __init__(self, width):
        super().__init__(width)
        self.up = nn.Sequential(self.up, nn.Dropout())


class HasNumpyGain(Block):
    def __init__(self, width):
        super().__init__(width)
        self.gain = numpy.float32(0.5)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (DrawsInPython, "it draws random numbers" if torch.__version__ >= "2.14" else "torch cannot trace it"),
        (DrawsInTorch, "it draws random numbers"),
        (DropsOut, "it draws random numbers for a dropout"),
        (HasNumpyGain, "is a number or an array that torch would turn into a tensor"),
    ],
)
def test_a_seed_gives_eagers_result_and_leaves_eagers_state(store, block, reason):
    toy, inputs, outcomes = Compiled(store, Toy(block), unbacked=False), toy_inputs(), []
    for model in (toy.eager.train(), toy.model.train(), toy.model):
        torch.manual_seed(0), random.seed(0)
        with torch.no_grad():
            outcomes.append((model(*inputs), float(torch.rand(())), random.random()))
    job, (expected, *state) = Outcome(toy.handle.report()["runs"][-1:], 0, 0, 0), outcomes[0]
    for result, *later in outcomes[1:]:  # an older torch leaves the draw live, and compiles the rest in pieces
        assert relative_error(result, expected) <= (1e-6 if job.run["in_pieces"] else 0)
        assert later == state
    assert reason in job.reasons


def test_another_thread_draws_and_runs_as_if_nothing_were_built_or_verified(store):
    toy, inputs, done, seen = Compiled(store, Toy(Plain)), toy_inputs(), threading.Event(), []

    def observe():
        return float(torch.rand(())), random.random(), torch.compiler.is_compiling(), nn.Module.__call__

    def other():
        while not done.is_set():
            seen.append(observe())
            time.sleep(0.001)

    torch.manual_seed(0), random.seed(0)
    (thread := threading.Thread(target=other)).start()
    with torch.no_grad():
        toy.model(*inputs)
    done.set(), thread.join()
    torch.manual_seed(0), random.seed(0)
    assert len(seen) > 20
    assert seen == [observe() for _ in seen]
    assert toy.handle.report()["models"][0]["buckets"][0]["verified"]


def test_the_tensors_on_which_inductor_times_kernels_leave_the_seed_alone():
    from torch._dynamo.testing import rand_strided

    before = torch.get_rng_state()
    with isolation.own_random_numbers():
        drawn = rand_strided((9,), (1,)), torch.randn_like(torch.empty(9)), torch.randint(0, 99, (9,))
    assert ([len(tensor.unique()) > 4 for tensor in drawn], torch.get_rng_state().equal(before)) == ([True] * 3, True)


def test_a_step_whose_bucket_fails_while_it_overwrites_an_input_is_run_again(overwriting_store, monkeypatch):
    def fail(results):
        raise LateFailure from ValueError("a fault in the last kernel")

    toy = Compiled(overwriting_store, Toy(Overwrites))
    assert toy().compiled
    spoil(monkeypatch, fail)
    job = toy()
    assert (job.eager, "The step was run again" in job.reasons) == (True, True)
