"""A restore with no trace serves only the code and state that were traced. `verify` is off, so as not to help."""

import contextlib
import copy
import dataclasses
import importlib.machinery
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from support.toys import NEVER_BUILD, STATIC, Block, Compiled, Toy, toy_inputs
from torch import nn
from torch.overrides import TorchFunctionMode

from shape_cache.compiler import Trace
from shape_cache.compiler.bindings import binding, guards
from shape_cache.compiler.versions import GUARDS_BOUND_METHODS
from shape_cache.runtime import restoring
from shape_cache.store import Store

helpers = types.ModuleType("helpers")
helpers.bend = lambda x, amount=2.0: torch.tanh(x * amount)
SHIFT = 0.25
FACTORS = (1.5, 2.5)


class Base(Block):
    def mix(self, x, context):
        return super().mix(x, context) * FACTORS[0] + FACTORS[1]


class Intricate(Base):
    LIMIT = 3.0

    def __init__(self, width):
        super().__init__(width)
        self.norm, self.options = nn.LayerNorm(width), {"scale": 0.5}
        self.pool = nn.functional.max_pool2d
        self.helper = types.SimpleNamespace(on=True)

    @property
    def doubled(self):
        return 2 * self.gain

    def forward(self, x, context):
        mixed = super().mix(self.norm(x), context) * self.options.get("scale", 1.0) * self.doubled
        mixed = helpers.bend(mixed + SHIFT).clamp(max=self.LIMIT) if self.helper.on else mixed
        mixed = self.pool(mixed[:, None], 1)[:, 0] * getattr(helpers, "boost", 1.0)
        return (x if x is context else x * getattr(self, "extra", 0.75)) + mixed


def intricate(store, **settings):
    return Compiled(store, Toy(Intricate), verify=False, **STATIC, **settings)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    store = tmp_path_factory.mktemp("intricate")
    assert intricate(store)(prompt=6).builds == 1
    return store


@pytest.fixture
def frozen(built, store):
    shutil.copytree(built, store)
    return lambda: intricate(store, freeze_after_warmup=True, warmup_runs=0)


def on_both(change):
    return lambda patch, toy: [change(block) for block in toy.both()]


CHANGES = {
    "a function of a module": lambda patch, _: patch.setattr(helpers, "bend", lambda x, amount=2.0: x.sin()),
    "a function's code": lambda patch, _: patch.setattr(helpers.bend, "__code__", (lambda x, amount=2.0: x).__code__),
    "a default": lambda patch, _: patch.setattr(helpers.bend, "__defaults__", (0.1,)),
    "a global": lambda patch, _: patch.setitem(globals(), "SHIFT", -1.0),
    "an item of a global": lambda patch, _: patch.setitem(globals(), "FACTORS", (-1.5, 0.5)),
    "a class attribute": lambda patch, _: patch.setattr(Intricate, "LIMIT", 0.1),
    "a base's method": lambda patch, _: patch.setattr(Block, "mix", lambda self, x, context: -x),
    "a property": lambda patch, _: patch.setattr(Intricate, "doubled", property(lambda self: 0.1)),
    "a method of torch's": lambda patch, _: patch.setattr(nn.LayerNorm, "forward", lambda self, x: x * 9),
    "a function of torch's": lambda patch, _: patch.setattr(torch, "tanh", torch.sin),
    "a new attribute of a module": lambda patch, _: patch.setattr(helpers, "boost", 3.0, raising=False),
    "a function with the same code": on_both(lambda block: setattr(block, "pool", nn.functional.adaptive_max_pool2d)),
    "an attribute": on_both(lambda block: setattr(block, "gain", -1.0)),
    "a new attribute": on_both(lambda block: setattr(block, "extra", 0.1)),
    "an entry": on_both(lambda block: block.options.update(scale=0.01)),
    "a lost entry": on_both(lambda block: block.options.clear()),
    "a helper's state": on_both(lambda block: setattr(block.helper, "on", False)),
    "a hook": on_both(lambda block: block.up.register_forward_hook(lambda *given: given[-1] * 5)),
    "a layer's own forward": on_both(lambda block: setattr(block.norm, "forward", lambda x: x * 9)),
    "a lost weight": on_both(lambda block: setattr(block.down, "bias", None)),
}


def test_a_restore_needs_no_trace(frozen):
    job = frozen()(prompt=6)
    assert (job.compiled, job.run["restored"], job.traces, job.builds, job.compiler_runs) == (True, 1, 0, 0, 0)


# These change only a number by which the graph scales or shifts.
NUMBERS = ("a default", "a global", "an item of a global", "a property", "a new attribute of a module")
NUMBERS += ("an attribute", "a new attribute", "an entry", "a lost entry")


@pytest.mark.parametrize("when", ["before the restore", "after it", "in the middle of a run"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_eagers_result(frozen, monkeypatch, change, when):
    toy = frozen()
    with toy.handle.run() if when == "in the middle of a run" else contextlib.nullcontext():
        if when != "before the restore":
            assert toy(prompt=6).compiled
        CHANGES[change](monkeypatch, toy)
        job = toy(prompt=6)
        assert (job.builds, job.run["eager_calls"]) == (0, 0 if change in NUMBERS else 2)


@pytest.mark.parametrize("has_binding", [True, False], ids=["with a binding", "without"])
def test_a_trace_that_is_still_in_memory_sees_every_change_too(frozen, monkeypatch, has_binding):
    monkeypatch.setattr(binding.Binding, "all_in", lambda blobs: [])
    if not has_binding:
        monkeypatch.setattr(Trace, "_binding", lambda *_: None)
    toy = frozen()
    assert toy(prompt=6).traces == 1
    monkeypatch.setattr(restoring, "_trace_like", lambda *_: None)
    for change in (name for name in CHANGES if CHANGES[name].__qualname__ == "<lambda>"):
        with monkeypatch.context() as patch:
            CHANGES[change](patch, toy)
            assert toy(prompt=6).eager, change
        assert toy(prompt=6).compiled, change


PACK = """
from support.toys import Plain
SHORT = {}

class Packed(Plain):
    def forward(self, x, context):
        return self.first(x) if SHORT else self.second(self.first(x))
"""


def test_a_pack_that_is_imported_anew_and_its_old_model_each_get_their_own_constants(store, tmp_path, monkeypatch):
    def imported(short):
        """As ComfyUI names and loads it."""
        (path := tmp_path / "pack.py").write_text(PACK.format(short))
        module = types.ModuleType(str(path.with_suffix("")))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        importlib.machinery.SourceFileLoader(module.__name__, str(path)).exec_module(module)
        return Toy(module.Packed)

    old = imported(False)
    assert Compiled(store, old, verify=False)().builds == 1
    jobs = [Compiled(store, model, verify=False)() for model in (imported(True), copy.deepcopy(old))]
    assert [(job.compiled, job.builds) for job in jobs] == [(True, 1), (True, 0)]


def test_pythons_own_code_is_known_where_it_comes_from_a_zip(monkeypatch):
    embedded = contextlib.contextmanager.__code__.replace(co_filename="contextlib.py")
    monkeypatch.setattr(contextlib.contextmanager, "__code__", embedded)
    assert [guards._is_fixed_by_key(Path(name)) for name in ("enum.py", "model.py")] == [True, False]


def test_one_tensor_for_two_arguments_is_another_call(frozen):
    toy, (x, _) = frozen(), toy_inputs()
    assert toy.call(x, x).run["eager_calls"] == 1  # the second block gets two tensors


def test_a_torch_function_mode_is_not_bypassed(frozen):
    class Sine(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.sin if func is torch.tanh else func)(*args, **(kwargs or {}))

    toy = frozen()
    with Sine():
        assert toy(prompt=6).eager


def test_a_bucket_with_no_binding_is_restored_by_a_trace_which_gives_it_one(warm_store):
    store = Store(warm_store)
    (header,) = store.list(*store.models()).headers
    blobs = store.read(header)
    del blobs["binding.json"]
    store.write(header, blobs)
    jobs = [Compiled(warm_store)() for _ in range(2)]
    assert [(job.compiled, job.traces, job.builds) for job in jobs] == [(True, 1, 0), (True, 0, 0)]


def reworded(x, amount=2.0):
    """Another docstring, and the same graph."""
    return torch.tanh(x * amount)


def test_an_edit_that_keeps_the_graph_costs_one_trace_in_all_and_the_old_code_none(frozen, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(helpers, "bend", reworded)
        jobs = [frozen()(prompt=6) for _ in range(2)]
    jobs.append(frozen()(prompt=6))
    assert [(job.compiled, job.traces, job.builds) for job in jobs] == [(True, 1, 0), (True, 0, 0), (True, 0, 0)]


def test_a_new_binding_keeps_the_edited_codes_own_conditions_on_sizes(warm_store, monkeypatch):
    class Edited:
        def mix(self, x, context):
            mixed = self.down(torch.tanh(self.up(x + context.mean(1, keepdim=True))))
            return -mixed if x.shape[1] > 20 else mixed

    toys = [Compiled(warm_store, verify=False, **NEVER_BUILD) for _ in range(2)]  # their keys are of the old code
    monkeypatch.setattr(Block, "mix", Edited.mix)
    assert [(job.compiled, job.traces) for job in (toys[0](), toys[1](tokens=20))] == [(True, 1), (True, 0)]
    assert toys[1](tokens=21).eager


def switched(is_on):
    return lambda self, x, context: Block.mix(self, x, context) if is_on else x


@pytest.mark.skipif(not GUARDS_BOUND_METHODS, reason="on this torch such blocks run eagerly")
def test_a_bucket_keeps_its_latest_bindings(warm_store, monkeypatch):
    def job(gain):
        toy = Compiled(warm_store, **NEVER_BUILD)
        for block in toy.both():
            block.mix = types.MethodType(switched(gain), block)
        return toy()

    monkeypatch.setattr(binding, "KEPT", 2)
    assert [job(gain).traces for gain in (1, 2, 1, 3, 2, 1)] == [1, 1, 0, 1, 0, 1]


def test_a_method_that_is_bound_to_one_block_is_seen_to_change(warm_store):
    toy = Compiled(warm_store, verify=False, **NEVER_BUILD)
    for is_on in (True, False):
        for block in toy.both():
            block.mix = types.MethodType(switched(is_on), block)
        assert toy().compiled == (is_on and GUARDS_BOUND_METHODS)


def test_a_result_that_a_binding_cannot_put_together_is_restored_by_a_trace(store):
    @dataclasses.dataclass
    class Result:
        sample: torch.Tensor

    class Whole(Block):
        def forward(self, x, context):
            return Result(super().forward(x, context))

    jobs = [Compiled(store, Whole(), **STATIC)() for _ in range(2)]
    assert [(job.compiled, job.builds, job.traces) for job in jobs] == [(True, 1, 1), (True, 0, 1)]
