import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from support.probe_pack.state import torch_settings
from support.toys import Compiled, Toy, toy_inputs
from support.versions import batch_like_1

import shape_cache


def outline(model):
    return list(model.state_dict()), [type(part) for part in model.modules()], inspect.signature(model.forward)


def test_a_build_changes_no_torch_setting_and_no_argument(store, monkeypatch):
    monkeypatch.setattr(torch._dynamo, "reset", lambda: pytest.fail("Dynamo was reset"))
    before, inputs = torch_settings(), toy_inputs()
    toy = Compiled(store, duck_shape=True, size_oblivious=True, mode="max-autotune")
    with torch.no_grad():
        toy.model(*inputs)
    assert toy.handle.report()["runs"][-1]["built"] == 1
    assert torch_settings() == before
    assert [vars(tensor) for tensor in inputs] == [{}, {}]


def test_the_model_looks_the_same_and_remove_leaves_no_trace(warm_store):
    toy = Compiled(warm_store)
    assert toy().compiled
    assert outline(toy.model) == outline(toy.eager)
    toy.handle.remove()
    toy.handle.remove()
    assert [vars(part).keys() for part in toy.model.modules()] == [vars(part).keys() for part in toy.eager.modules()]
    toy()
    assert len(toy.handle.report()["runs"]) == 1


def test_remove_keeps_a_wrapper_that_came_later(warm_store):
    toy = Compiled(warm_store)
    for block in toy.both():
        block.forward = lambda *args, inner=block.forward: inner(*args) * 2
    assert toy().compiled
    toy.handle.remove()
    toy()
    assert len(toy.handle.report()["runs"]) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_uncompiled_and_uses_its_own_weights(warm_store, clone):
    toy = Compiled(warm_store)
    copied, other, inputs = clone(toy.model), Toy(), toy_inputs()
    copied.load_state_dict(other.state_dict())
    assert torch.equal(copied(*inputs), other(*inputs))
    assert toy.handle.report()["runs"] == []


def test_compiling_again_replaces_the_handle(warm_store):
    toy = Compiled(warm_store)
    first, toy.handle = toy.handle, shape_cache.compile(toy.model, warm_store)
    assert toy().compiled
    assert first.report()["runs"] == []


def test_a_removed_model_is_collected_while_its_handle_lives(store):
    toy = Compiled(store)
    assert toy().builds == 1
    handle, weight = toy.handle, weakref.ref(toy.model.stack[0].up.weight)
    handle.remove()
    del toy
    gc.collect()
    assert weight() is None
    assert handle.report()["models"][0]["buckets"][0]["live"]


def test_someone_elses_dynamo_reset_costs_no_build(warm_store):
    toy = Compiled(warm_store)
    toy()
    torch._dynamo.reset()
    job = toy()
    assert (job.builds, job.compiled) == (0, True)


def test_the_users_own_torch_compile_works_beside_a_frozen_model(warm_store):
    toy = Compiled(warm_store, freeze_after_warmup=True)
    graphs = []
    own = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    with toy.handle.run(), torch._dynamo.config.patch(error_on_recompile=True):
        assert toy(batch_like_1(2), 9).compiled
        own(torch.ones(3))
    assert len(graphs) == 1
