import shutil

import pytest
import torch
from support import relative_error
from support.toys import STATIC, Compiled, toy_inputs
from support.versions import batch_like_1

import shape_cache

pytestmark = pytest.mark.graph_backend

FROZEN = {**STATIC, "freeze_after_warmup": True}


def test_a_frozen_miss_runs_eagerly_with_no_trace_and_keeps_what_is_warm(static_store):
    toy = Compiled(static_store, **FROZEN)
    miss = toy(batch=2)
    assert (miss.builds, miss.traces, miss.compiler_runs, miss.eager, miss.run["frozen"]) == (0, 0, 0, True, True)
    assert miss.reasons == "Block ran uncompiled: the model is frozen, and batch is 2; it was built for 1."
    hit = toy()
    assert (hit.builds, hit.compiler_runs, hit.run["restored"], hit.compiled) == (0, 0, 1, True)


def test_the_grad_mode_of_the_call_and_of_its_tensors_does_not_matter(warm_store):
    toy = Compiled(warm_store, freeze_after_warmup=True, on_miss="error")
    for made_in in (torch.no_grad, torch.inference_mode):
        for called_in in (torch.inference_mode, torch.no_grad):
            with made_in():
                inputs = toy_inputs(batch_like_1(2), 9)
            with called_in():
                assert relative_error(toy.model(*inputs), toy.eager(*inputs)) < 1e-4
    assert [run["compiled_calls"] for run in toy.handle.report()["runs"]] == [2] * 4


def test_on_miss_error_stops_a_frozen_miss_only(static_store):
    toy = Compiled(static_store, **FROZEN, on_miss="error")
    with pytest.raises(
        shape_cache.MissError, match=r"token count of x is 9; .* on_miss is 'error'.* switch freeze off"
    ):
        toy(tokens=9)
    assert toy.handle.report()["runs"][-1]["state"] == "failed"
    assert toy().compiled
    toy.handle.thaw()
    assert toy(tokens=9).builds == 1


def test_runs_before_the_switch_and_before_a_restart_count(static_store):
    settings = {**FROZEN, "warmup_runs": 3}
    assert not Compiled(static_store, **settings)().run["frozen"]
    toy = Compiled(static_store, **settings)
    third, fourth = toy(tokens=7), toy(tokens=8)
    assert (third.run["frozen"], third.builds) == (False, 1)
    assert (fourth.run["frozen"], fourth.builds, fourth.eager) == (True, 0, True)


def test_all_calls_of_one_run_warm_up(store):
    toy = Compiled(store, **FROZEN)
    with toy.handle.run():
        assert [toy(tokens=6).builds, toy(tokens=9).builds] == [1, 1]
    assert len(toy.handle.report()["runs"]) == 1
    assert [toy(tokens=tokens).compiled for tokens in (6, 9, 7)] == [True, True, False]


def test_a_failed_run_does_not_count(store):
    toy = Compiled(store, **FROZEN)

    def cancelled():
        with toy.handle.run():
            toy()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cancelled()
    restarted = Compiled(store, **FROZEN)
    assert [restarted().run["frozen"], restarted().run["frozen"]] == [False, True]


def test_a_block_called_past_the_model_does_not_end_the_warm_up(static_store):
    toy = Compiled(static_store, **FROZEN, warmup_runs=2)
    with torch.no_grad():
        toy.model.stack[0](*toy_inputs())
    assert toy.handle.report()["runs"][-1]["compiled_calls"] == 1
    assert not toy().run["frozen"]


def test_freeze_belongs_to_the_handle_and_buckets_are_shared(static_store):
    frozen, thawed = Compiled(static_store, **STATIC), Compiled(static_store, **STATIC)
    frozen.handle.freeze()
    assert frozen(tokens=9).eager
    assert thawed(tokens=9).builds == 1
    after = frozen(tokens=9)
    assert (after.builds, after.compiled) == (0, True)


def test_warmup_runs_0_never_builds(store):
    toy = Compiled(store, freeze_after_warmup=True, warmup_runs=0)
    for job in (toy(), toy()):
        assert (job.builds, job.traces, job.eager) == (0, 0, True)
        assert "frozen, and nothing has been built for it" in job.reasons


@pytest.mark.parametrize("cause", ["cleared", "upgraded"])
def test_a_frozen_model_with_no_usable_bucket_warms_up_afresh(static_store, monkeypatch, cause):
    if cause == "cleared":
        next(static_store.glob("*/*.safetensors")).unlink()
    else:
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    toy = Compiled(static_store, **FROZEN)
    first, second = toy(), toy(tokens=9)
    assert (first.run["frozen"], first.builds) == (False, 1)
    assert "no usable build, so it warms up afresh" in first.reasons
    assert ("torch changed from" in first.reasons and "to 2.99.0" in first.reasons) == (cause == "upgraded")
    assert (second.run["frozen"], second.builds) == (True, 0)


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"runs": "1"}', b'{"runs": -4}', b"\xff\xfe", b"[" * 999])
def test_with_a_lost_count_a_model_that_has_buckets_is_warm(static_store, content):
    (count,) = static_store.glob("*/runs-*.json")
    count.unlink() if content is None else count.write_bytes(content)
    toy = Compiled(static_store, **FROZEN, warmup_runs=5)
    assert [toy(tokens=9).run["frozen"], toy(tokens=9).run["frozen"]] == [True, True]


def test_with_a_count_that_cannot_be_written_a_model_that_has_buckets_is_warm(static_store, monkeypatch):
    def refuse(*paths):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("os.replace", refuse)
    job = Compiled(static_store, **FROZEN, warmup_runs=5)(tokens=9)
    assert (job.run["frozen"], job.builds) == (True, 0)
    assert "The store cannot be written" in job.reasons


def test_live_buckets_outlast_the_store(static_store):
    toy = Compiled(static_store, **FROZEN)
    toy()
    shutil.rmtree(static_store)
    assert [(job.compiled, job.builds) for job in (toy(tokens=9), toy())] == [(False, 0), (True, 0)]
