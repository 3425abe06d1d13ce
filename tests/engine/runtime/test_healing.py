"""A frozen model whose bucket is outdated or lost warms up afresh by itself. One that was never warm does not."""

import os
import types

import pytest
from support.buckets import answer, ids_in
from support.toys import NEVER_BUILD, STATIC, Compiled, Plain, Toy, spoil

from shape_cache.store import Store

pytestmark = pytest.mark.graph_backend

FROZEN = {"freeze_after_warmup": True, "max_graphs": 1}
helpers = types.ModuleType("helpers")
helpers.through = lambda block, x: block.second(block.first(x))


class Helped(Plain):
    def forward(self, x, context):
        return helpers.through(self, x)


def test_after_an_update_of_a_helper_the_stale_bucket_neither_counts_nor_stays_in_use(store, monkeypatch):
    assert Compiled(store, Toy(Helped), **FROZEN)().builds == 1
    (stale,) = store.glob("*/*.safetensors")
    os.utime(stale, (1, 1))
    monkeypatch.setattr(helpers, "through", lambda block, x: block.first(x))
    serving = Compiled(store, Toy(Helped), **NEVER_BUILD)()
    assert (serving.eager, serving.builds) == (True, 0)
    healing, later = (Compiled(store, Toy(Helped), **FROZEN)() for _ in range(2))
    assert (healing.builds, healing.compiled, healing.run["frozen"]) == (1, True, False)
    assert "Helped had a build, but the code that it calls has changed, so the model warms up afresh" in healing.reasons
    assert (later.compiled, later.run["frozen"], later.traces, later.reasons) == (True, True, 0, "")
    assert [item["id"] for item in answer(store, "prune", "--unused-days", "1")["removed"]] == [stale.stem]


@pytest.mark.parametrize("loss", ["evicted", "removed on purpose"])
def test_only_the_size_that_was_evicted_is_built_again(store, loss):
    def restarted():
        return Compiled(store, Toy(Plain), **STATIC, freeze_after_warmup=True)

    with (toy := restarted()).handle.run():
        toy(tokens=6)
        (path,) = store.glob("*/*.safetensors")
        toy(tokens=7)
    os.utime(path, (1, 1))
    answer(store, *(("prune", "--unused-days", "1") if loss == "evicted" else ("remove", path.stem)))
    toy = restarted()
    jobs = [toy(tokens=tokens) for tokens in (8, 7, 6, 8)]
    assert [job.builds for job in jobs] == [0, 0, loss == "evicted", 0]
    assert [job.run["frozen"] for job in jobs] == [True, True, loss != "evicted", True]


def test_a_stored_bucket_that_fails_here_is_replaced_only_by_a_build_that_has_passed(store, monkeypatch):
    settings = {**STATIC, "freeze_after_warmup": True}
    Compiled(store, Toy(Plain), **settings)()
    (path,) = store.glob("*/*.safetensors")
    before = path.stat().st_ino
    with monkeypatch.context() as patch:
        spoil(patch, lambda results: [result + 1 for result in results])
        toy = Compiled(store, Toy(Plain), **settings)
        jobs = [toy(), toy(), toy()]
    assert ([job.eager for job in jobs], sum(job.builds for job in jobs), path.stat().st_ino) == ([True] * 3, 1, before)


def test_a_build_that_had_ended_when_the_job_was_cancelled_is_stored(store, monkeypatch):
    def cancel(*_):
        raise KeyboardInterrupt

    toy = Compiled(store, Toy(Plain))
    with monkeypatch.context() as patch:
        patch.setattr("shape_cache.runtime.long_way.mismatch", cancel)
        with pytest.raises(KeyboardInterrupt):
            toy.handle.warm("64x64", lambda entry: toy())
    assert (len(ids_in(store)), Compiled(store, Toy(Plain), **NEVER_BUILD)().compiled) == (1, True)


@pytest.mark.parametrize(
    "content", [b"[" * 200_000, b'{"built": {"a": ["b", [[]]], "c": 1}, "doubted": [{}]}'], ids=len
)
def test_damaged_notes_are_made_anew(warm_store, content):
    (notes,) = warm_store.glob("*/model.json")
    notes.write_bytes(content)
    assert answer(warm_store, "list")["models"][0]["buckets"] == 1
    assert Compiled(warm_store, freeze_after_warmup=True)().compiled
    assert Store(warm_store).read_notes(notes.parent.name).architecture == "Toy"
