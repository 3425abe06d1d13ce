"""What a real worker builds, and what becomes of it. One worker serves these tests in turn."""

import threading

import pytest
import torch
from support.buckets import ids_in
from support.toys import STATIC, Block, Compiled, Numbered, Toy, spoil, toy_inputs
from support.versions import UNBACKED
from support.workers import Gate, in_background, until, workers

from shape_cache.builds import builder


@pytest.fixture(scope="module", autouse=True)
def gate():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shape_cache.runtime.engine.script_builder", builder.Builder(gate := Gate()))
        yield gate
    for worker in workers():  # it would wait for more
        worker.kill()


def test_the_worker_builds_under_the_calls_autocast_and_within_max_graphs(store, gate):
    toy, gate.is_open = in_background(store, max_graphs=1, **STATIC), False

    def job(tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return toy.call(*toy_inputs(tokens=tokens), bound=2e-2)

    threads = [threading.Thread(target=job, args=(tokens,)) for tokens in (5, 6)]
    for thread in threads:
        thread.start()
        thread.join()
    gate.is_open = True
    assert toy.handle.wait(300)
    assert ["has one now" in run["summary"] for run in toy.handle.report()["runs"]] == [True, False]
    assert "did not get all that it needs" in toy.handle.report()["runs"][1]["summary"]
    assert (len(ids_in(store)), job(5).compiled, job(6).eager) == (1, True, True)


def test_code_that_only_this_process_has_is_not_served_by_a_workers_bucket(store, monkeypatch):
    monkeypatch.setattr(Block, "mix", lambda self, x, context: self.down(torch.sin(self.up(x))))
    toy = in_background(store, verify=False)
    assert toy().eager
    assert toy.handle.wait(300)
    assert ids_in(store) == set()
    job = in_background(store, verify=False)()  # as the script's next run
    assert (job.compiled, job.builds) == (True, 1)
    assert "built in the job: a worker's code or settings differ from this process's" in job.reasons


def test_blocks_that_differ_in_state_but_not_in_graph_are_built_once(store, caplog):
    model = Toy(Numbered)
    model.stack[1].number = 2
    toy = in_background(store, model, freeze_after_warmup=True)
    assert toy().eager
    assert toy.handle.wait(300)
    job = toy()
    assert (job.compiled, job.builds, caplog.text.count("has built Numbered in the background")) == (True, 0, 1)


@pytest.mark.skipif(not UNBACKED, reason="this torch has no unbacked batch to fall back from")
def test_a_bucket_that_fails_its_first_check_is_built_again_with_a_backed_batch_despite_freeze(store, monkeypatch):
    toy = in_background(store, freeze_after_warmup=True)
    toy()
    assert toy.handle.wait(300)
    with monkeypatch.context() as patch:
        spoil(patch, lambda results: [result + 1 for result in results])
        assert "its build was retired" in toy().reasons
    assert not toy().run["frozen"]
    assert toy.handle.wait(300)
    job = toy()
    assert (job.compiled, job.run["frozen"], "is built once for batch 1" in job.reasons) == (True, True, True)


def test_each_bucket_serves_as_it_arrives_and_its_run_counts_with_the_last(store, gate):
    toy = in_background(store, freeze_after_warmup=True, **STATIC)
    with toy.handle.run():
        toy(tokens=6)
        until(lambda: ids_in(store))
        gate.is_open = False
        toy(tokens=7)
    assert until(lambda: toy(tokens=6).compiled)
    early = toy(tokens=7)
    assert (early.eager, early.run["frozen"]) == (True, True)
    assert "frozen, and its build had not finished" in early.reasons
    assert not Compiled(store, freeze_after_warmup=True, **STATIC)(tokens=6).run["frozen"]
    gate.is_open = True
    assert toy.handle.wait(300)
    jobs = [toy(tokens=tokens) for tokens in (6, 7, 8)]
    assert [(job.compiled, job.run["frozen"], job.builds) for job in jobs] == [(True, True, 0)] * 2 + [(False, True, 0)]
    assert toy.handle.report()["background"] == []
