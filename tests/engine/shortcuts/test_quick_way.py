"""After a run's first call of a region, the others take a shortcut. It must see all that the long way sees."""

import collections

import pytest
import torch
from support import relative_error
from support.toys import NEVER_BUILD, WIDTH, Compiled, Overwrites, Toy, toy_inputs
from support.versions import batch_like_1
from torch.profiler import profile

from shape_cache.runtime import dispatch
from shape_cache.util.headroom import with_headroom


@pytest.fixture
def long_ways(monkeypatch):
    calls, serve = [], dispatch.serve
    monkeypatch.setattr(dispatch, "serve", lambda *given: calls.append(1) or serve(*given))
    return calls


def test_only_the_first_call_at_each_size_goes_the_long_way(warm_store, long_ways):
    toy = Compiled(warm_store)
    with toy.handle.run():
        jobs = [toy(batch_like_1(batch), tokens) for batch, tokens in ((1, 6), (1, 6), (2, 9), (1, 6), (2, 9))]
    assert (jobs[-1].run["compiled_calls"], len(long_ways)) == (10, 2)


@pytest.mark.parametrize(
    "state",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.enable_grad,
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda module, _, output: output * 2),
    ],
    ids=["autocast", "gradients", "a hook on all modules"],
)
def test_torchs_state_is_seen_in_the_middle_of_a_run(warm_store, state):
    toy, inputs = Compiled(warm_store, **NEVER_BUILD), toy_inputs()
    with toy.handle.run(), torch.no_grad():
        assert toy().compiled
        with state():
            assert torch.equal(toy.model(*inputs), toy.eager(*inputs))
    assert toy.handle.report()["runs"][-1]["eager_calls"] == 2


LAYOUTS = {
    "offset": lambda: torch.randn(1, 9, WIDTH)[:, 3:],
    "transposed": lambda: torch.randn(1, WIDTH, 6).transpose(1, 2),
    "negated": lambda: torch.randn(1, 6, WIDTH)._neg_view(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("argument", [0, 1])
def test_an_argument_may_change_its_layout_in_the_middle_of_a_run(overwriting_store, layout, argument):
    toy, inputs = Compiled(overwriting_store, Toy(Overwrites)), [*toy_inputs(prompt=6)]
    inputs[argument] = LAYOUTS[layout]()
    with toy.handle.run(), torch.no_grad():
        toy(prompt=6)
        expected, version = toy.eager(*map(torch.clone, inputs)), inputs[0]._version
        assert toy.model(*inputs) is inputs[0]
    assert relative_error(inputs[0].resolve_neg(), expected) < 1e-4
    assert inputs[0]._version > version
    assert toy.handle.report()["runs"][-1]["compiled_calls"] == 4


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_arguments_that_come_to_overlap_in_the_middle_of_a_run_are_refused(overwriting_store, step):
    toy, x = Compiled(overwriting_store, Toy(Overwrites)), torch.randn(1, 8, WIDTH)
    with toy.handle.run():
        assert toy(tokens=8).compiled
        job = toy.call(x, x[:, ::2] if step == 2 else x[:, 4:])
    assert (job.run["eager_calls"], "shares memory with context" in job.reasons) == (2, True)


def test_neither_an_overwritten_argument_nor_a_slice_is_copied(overwriting_store):
    toy = Compiled(overwriting_store, Toy(Overwrites))
    x, context = torch.randn(1, 7, WIDTH)[:, 1:], torch.randn(1, 5, WIDTH)[:, 1:]
    toy()
    with toy.handle.run(), torch.no_grad(), profile() as profiled:
        for block in toy.model.stack:  # the long way, and the shortcut
            block(x, context)
    operations = collections.Counter(event.name for event in profiled.events() if event.cpu_parent is None)
    assert (operations["aten::addmm"], operations["aten::copy_"], operations["aten::clone"]) == (4, 0, 0)


def test_a_models_calls_map_no_memory_at_any_depth_of_the_stack():
    resource = pytest.importorskip("resource")

    def deeper(depth, function):
        return deeper(depth - 1, function) if depth else function()

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(200):
            deeper(30, int)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults = [deeper(depth, lambda: with_headroom(page_faults, (), {})) for depth in range(0, 300, 5)]
    assert sorted(faults)[-3] < 100  # another thread may cause some. With no headroom a fifth of the depths have 200
