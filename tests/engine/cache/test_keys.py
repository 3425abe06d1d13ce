"""Each ingredient of the key gives a miss that names it, and nothing else does."""

import collections
import contextlib
import functools
import os
import shutil
import sys
import types

import pytest
import torch
from support import ROOT
from support.toys import NEVER_BUILD, SHARING_HEADERS, Block, Compiled, Plain, Toy, in_new_process

from shape_cache.blocks.host import Process
from shape_cache.buckets.header import key_changes
from shape_cache.compiler import environment, packages
from shape_cache.compiler.environment import Ambient
from shape_cache.store import Store


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


@contextlib.contextmanager
def patching(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*arguments)
        environment._cpu.cache_clear()
        yield
    environment._cpu.cache_clear()


THREADS, MATMUL = torch.get_num_threads(), torch.backends.mkldnn.matmul
set_precision = functools.partial(setattr, MATMUL, "fp32_precision")
PYTHON_4 = types.SimpleNamespace(version_info=collections.namedtuple("Version", "major minor")(4, 0))
CHANGES = {
    "torch": (lambda: patching(torch, "__version__", "9.0.1"), f"from {torch.__version__} to 9.0.1"),
    "Python": (
        lambda: patching("shape_cache.buckets.machine.sys", PYTHON_4),
        "from {}.{} to 4.0".format(*sys.version_info),
    ),
    "platform": (lambda: patching("platform.libc_ver", lambda: ("musl", "1")), "from "),
    "device": (lambda: patching(environment, "instruction_sets", lambda: "other"), "from cpu ("),
    "the blocks' code": (lambda: patching(Block, "mix", lambda self, x, context: x), "from "),
    "comfy-kitchen": (lambda: patching(Process, "ingredients", lambda self: {"comfy-kitchen": "2"}), "from unset to 2"),
    "format": (lambda: patching("shape_cache.cache.model.FORMAT", 2), "from 1 to 2"),
    "autocast": (lambda: torch.autocast("cpu", torch.bfloat16), "from off to bfloat16"),
    "default dtype": (
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        "from float32 to float64",
    ),
    "matmul precision": (lambda: setting(set_precision, "bf16", MATMUL.fp32_precision), "from ieee to bf16"),
    "deterministic algorithms": (lambda: setting(torch.use_deterministic_algorithms, True, False), "from off to on"),
}
POLICY = {"dynamic": False, "unbacked": False, "duck_shape": True, "size_oblivious": True}
POLICY |= {"scope": "whole", "mode": "max-autotune"}


def the_key(store):
    (entry,) = Store(store).entries()
    return Store(store).load(entry.model, entry.id).header.key


def test_these_tests_cover_every_ingredient(warm_store):
    assert the_key(warm_store).keys() == {*CHANGES, *POLICY, "model", "region"} - {"comfy-kitchen"}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_environment_is_a_miss_that_names_it(warm_store, name):
    change, words = CHANGES[name]
    with change():
        missed = Compiled(warm_store, **NEVER_BUILD)()
    assert (missed.eager, f"frozen, and {name} changed {words}" in missed.reasons) == (True, True), missed.reasons
    assert missed.reasons.count(" changed from ") == 1
    assert Compiled(warm_store, **NEVER_BUILD)().compiled


@pytest.mark.parametrize("name", POLICY)
def test_a_change_of_policy_is_a_miss_that_names_it(warm_store, name):
    missed = Compiled(warm_store, **NEVER_BUILD, **{name: POLICY[name]})()
    assert (missed.eager, f"{name} changed from {the_key(warm_store)[name]} to " in missed.reasons) == (True, True)


def test_a_bucket_that_one_thread_has_built_serves_many_and_all_of_them_work(store):
    class Sums(Block):
        def forward(self, x, context):
            return x - x.mean()

    with setting(torch.set_num_threads, 1, THREADS):
        assert Compiled(store, Toy(Sums))(tokens=2**13).builds == 1
    with setting(torch.set_num_threads, 17, THREADS):
        job = Compiled(store, Toy(Sums), **NEVER_BUILD)(tokens=2**14)
    assert (job.compiled, job.builds, job.traces, job.reasons) == (True, 0, 0, "")
    (entry,) = Store(store).entries()
    source = Store(store).load(entry.model, entry.id).blobs["program.py"]
    assert (b"#pragma omp parallel\n" in source, b"num_threads(" in source) == (True, False)


def test_another_architecture_is_another_model(warm_store):
    longer = Toy()
    longer.stack.append(Block())
    for model in (longer, Toy(Plain)):
        missed = Compiled(warm_store, model, **NEVER_BUILD)()
        assert (missed.eager, "nothing has been built for it" in missed.reasons) == (True, True)
        assert missed.run["model_hash"] != the_key(warm_store)["model"]


def test_a_gpus_name_and_tritons_version_are_named_and_its_index_does_not_count(monkeypatch):
    def key(index, name, triton):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=triton))
        try:
            return Ambient.now(torch.device("cpu"))._replace(device=torch.device("cuda", index)).machine()
        finally:
            environment._accelerator.cache_clear()
            environment._triton.cache_clear()

    usual = key(0, "A", "3.8.0")
    assert key_changes(usual, key(0, "B", "3.8.0")) == ["device changed from cuda:0 (A) to cuda:0 (B)"]
    assert key_changes(usual, key(1, "A", "3.8.0")) == []
    assert key_changes(usual, key(0, "A", "3.9.0")) == ["Triton changed from 3.8.0 to 3.9.0"]


def test_the_install_path_file_names_comments_weights_and_load_state_do_not_count(warm_store, tmp_path):
    moved = tmp_path / "another install \u00e9"
    shutil.copytree(ROOT / "shape_cache", moved / "shape_cache")
    shutil.copytree(ROOT / "tests" / "support", moved / "support")
    (moved / "support" / "toys.py").write_text("# a comment\n\n" + (moved / "support" / "toys.py").read_text())
    warm_store.rename(moved / "renamed")
    script = f"""
        assert shape_cache.__file__.startswith({str(moved)!r})
        torch.save(Toy().half().state_dict(), "fine-tune.pt")
        with torch.device("meta"):
            model = Toy()
        model.load_state_dict(torch.load("fine-tune.pt"), assign=True)
        job = Compiled({str(moved / "renamed")!r}, model.float().requires_grad_(False), **NEVER_BUILD)()
        """
    job = in_new_process(script, tmp_path, PYTHONPATH=str(moved))
    assert (job.builds, job.compiled, job.run["restored"]) == (0, True, 1)


helpers = types.ModuleType("helpers_of_the_host")
helpers.__file__ = __file__


def test_an_edit_to_a_function_in_another_module_of_the_host_is_no_hit(store, monkeypatch):
    class Calling(Plain):
        def forward(self, x, context):
            return helpers.through(self, x)

    monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
    helpers.through = lambda block, x: block.second(block.first(x))
    assert Compiled(store, Toy(Calling))().builds == 1
    helpers.through = lambda block, x: block.first(block.first(x))
    assert Compiled(store, Toy(Calling), **NEVER_BUILD, verify=False)().eager
    assert Compiled(store, Toy(Calling), verify=False)().builds == 1


OPS = """
import torch
library = torch.library.Library("unrelated_name", "DEF")
library.define("mix(Tensor x, Tensor weight) -> Tensor")
library.impl("mix", lambda x, weight: x @ {}, "CompositeImplicitAutograd")
"""
WITH_OPS = """
    import toy_ops.ops
    class Mixing(Plain):
        def forward(self, x, context):
            return torch.ops.unrelated_name.mix(self.first(x), self.second.weight)
    job = Compiled("store", Toy(Mixing), freeze_after_warmup=True, verify=False, max_graphs=1)()
    assert Compiled("store", Toy(Mixing), **NEVER_BUILD, verify=False)().compiled
    """


def test_an_edit_to_a_custom_ops_package_is_a_miss_that_names_it(tmp_path):
    (tmp_path / "toy_ops").mkdir()
    (tmp_path / "toy_ops" / "__init__.py").write_text("__version__ = '1.0'")
    for weight in ("weight", "weight.t()"):  # the op's body is built in, and no guard covers it
        (tmp_path / "toy_ops" / "ops.py").write_text(OPS.format(weight))
        job = in_new_process(WITH_OPS, tmp_path, **SHARING_HEADERS)
        assert (job.builds, job.compiled) == (1, True)
    assert "the package toy_ops changed from " in job.reasons


def test_a_packages_fingerprint_ignores_its_place_but_not_an_update_under_the_process(tmp_path, monkeypatch):
    def fingerprint(folder, text, *, fresh=False):
        (tmp_path / folder / "toy_ops").mkdir(parents=True)
        (path := tmp_path / folder / "toy_ops" / "__init__.py").write_bytes(text)
        os.utime(path, None if fresh else (1, 1))
        monkeypatch.syspath_prepend(tmp_path / folder)
        return packages.fingerprint.__wrapped__("toy_ops")

    assert fingerprint("a", b"x = 1\n") == fingerprint("b", b"x = 1\r\n") != fingerprint("c", b"x = 2\n")
    assert fingerprint("d", b"x = 1\n", fresh=True) != fingerprint("e", b"x = 1\n")
