"""`max_graphs`, and the words for each miss and rebuild."""

import inspect
import logging

import pytest
import torch
from support.toys import STATIC, Block, Compiled, Toy, toy_inputs

import shape_cache
from shape_cache.buckets.trie import GraphTrie, Step
from shape_cache.runtime.engine import KEPT_RUNS

pytestmark = pytest.mark.graph_backend


class Branching(Block):
    def forward(self, x, context):
        mixed = self.mix(x, context)
        if x.shape[1] > 10:
            return x + torch.sin(mixed)
        return x + torch.cos(mixed)


def line_of(text):
    lines, first = inspect.getsourcelines(Branching)
    return f"reporting/test_reasons.py:{first + next(index for index, line in enumerate(lines) if text in line)}"


def test_a_graph_over_the_limit_is_reported_where_it_diverges(store):
    divergence = f"leaves the known ones at sin ({line_of('sin')}), where they have cos ({line_of('cos')})"
    assert Compiled(store, Toy(Branching), max_graphs=1)(tokens=6).builds == 1
    files = {path: path.read_bytes() for path in store.glob("*/*.safetensors")}

    toy = Compiled(store, Toy(Branching), max_graphs=1)  # the trie comes from the store
    over = toy(tokens=12)
    assert (over.builds, over.eager) == (0, True)
    assert "reached max_graphs (1), and the token count of x is 12; it was built for 10 or less" in over.reasons
    assert divergence in over.reasons
    (miss,) = over.run["misses"]
    assert (miss["outcome"], miss["calls"], miss["advice"]) == ("eager", 2, "Raise max_graphs, or remove a build.")
    known, own = miss["tree"]["branches"]
    assert (miss["tree"]["leaves"], miss["tree"]["operations"] > 0) == ([], True)
    assert (known["first"], own["first"]) == (f"cos ({line_of('cos')})", f"sin ({line_of('sin')})")
    assert [leaf["bucket_id"] for leaf in (*known["leaves"], *own["leaves"])] == [next(iter(files)).stem, None]
    assert known["leaves"][0]["covers"].startswith("sizes with 2 to 10 tokens, ")
    again = toy(tokens=14)
    assert (again.traces, again.eager) == (0, True)
    assert divergence in again.reasons
    assert toy(tokens=8).compiled
    assert {path: path.read_bytes() for path in store.glob("*/*.safetensors")} == files

    rebuilt = Compiled(store, Toy(Branching), max_graphs=2)(tokens=12)
    assert rebuilt.builds == 1
    assert rebuilt.reasons.startswith("Branching was built again: the token count of x is 12")
    assert divergence in rebuilt.reasons
    assert [(miss["outcome"], len(miss["tree"]["branches"])) for miss in rebuilt.run["misses"]] == [("built", 2)]
    lowered = Compiled(store, Toy(Branching), max_graphs=1)
    assert [(job.builds, job.compiled) for job in (lowered(tokens=6), lowered(tokens=12))] == [(0, True)] * 2


def test_many_misses_over_the_limit_leave_a_stored_bucket_restorable(static_store):
    toy = Compiled(static_store, **STATIC, max_graphs=1)
    misses = [toy(tokens=tokens) for tokens in range(7, 47)]
    assert all(job.eager and not job.builds and "max_graphs" in job.reasons for job in misses)
    assert not any("leaves the known" in job.reasons for job in misses)  # they differ by size alone
    assert misses[-1].traces == 0
    assert toy().compiled


def test_on_miss_error_stops_a_job_over_the_limit(static_store):
    with pytest.raises(shape_cache.MissError, match=r"max_graphs \(1\), and batch is 2; .* raise max_graphs"):
        Compiled(static_store, **STATIC, max_graphs=1, on_miss="error")(batch=2)


def test_the_words_for_other_misses(static_store):
    toy = Compiled(static_store, **STATIC, freeze_after_warmup=True)
    assert "the prompt length (context) is 7; it was built for 4" in toy(prompt=7).reasons
    with torch.autocast("cpu", torch.bfloat16):
        assert "autocast changed from off to bfloat16" in toy().reasons
    assert toy().compiled
    for block in toy.both():
        block.gain = torch.tensor(0.25)
    assert "block.gain differs from what it was built with" in toy().reasons
    assert toy().traces == 0
    toy.model.double(), toy.eager.double()
    reasons = toy.call(*toy_inputs(dtype=torch.float64)).reasons
    assert "x is a 3-d float64 tensor on cpu; it was built for a 3-d float32 tensor on cpu" in reasons


def test_the_trie_tells_a_longer_a_shorter_and_a_known_graph_apart():
    a, b, c, d = (Step(name, f"model.py:{line}") for line, name in enumerate("abcd", 1))
    trie = GraphTrie([[a, b], [a, c]])
    assert trie.divergence([a, c]) is None
    assert trie.divergence([a, d]).endswith("at d (model.py:4), where they have b (model.py:2) or c (model.py:3)")
    assert trie.divergence([a, b, d]).endswith("at d (model.py:4), where they have the end of the graph")
    assert "at the end of the graph" in trie.divergence([a])
    assert GraphTrie().divergence([a]) is None


def test_each_run_logs_one_line_and_the_report_is_bounded(warm_store, caplog):
    toy = Compiled(warm_store)
    with caplog.at_level(logging.INFO, "shape_cache"):
        toy()
    (line,) = [record.getMessage() for record in caplog.records if record.name == "shape_cache"]
    assert line.startswith("Shape Cache: Toy (")
    assert "2 calls compiled, 0 uncompiled; 0 built, 1 restored; waited" in line
    for _ in range(KEPT_RUNS):
        toy()
    report = toy.handle.report()
    assert [run["restored"] for run in report["runs"]] == [0] * KEPT_RUNS
    assert [bucket["hits"] for bucket in report["models"][0]["buckets"]] == [2 * (KEPT_RUNS + 1)]


class WithExperts(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.experts, self.around = torch.nn.ModuleList([Block(), Block()]), torch.nn.Linear(width, 8 * width)

    def forward(self, x, context):
        return sum(expert(x, context) for expert in self.experts) * self.around(x).mean()


def test_the_share_counts_the_layers_that_are_in_no_region(store):
    job = Compiled(store, Toy(WithExperts))()
    assert (job.compiled, job.run["compiled_share"]) == (True, pytest.approx(0.5, abs=0.01))
    assert job.run["summary"].endswith("%): only parts of its blocks can be compiled")


class TwoKinds(Toy):
    def __init__(self):
        super().__init__()
        self.more = torch.nn.ModuleList([Branching(), Branching()])

    def forward(self, x, context):
        return self.more[1](self.more[0](super().forward(x, context), context), context)


def test_a_removed_build_is_not_blamed_on_a_setting_of_another(store):
    assert [Compiled(store, TwoKinds(), dynamic=dynamic)().builds for dynamic in (True, False)] == [2, 2]
    toy = Compiled(store, TwoKinds(), dynamic=False, freeze_after_warmup=True)
    assert toy().compiled
    catalogue = toy.handle._engine.catalogue([torch.device("cpu")])
    (model,) = toy.handle.report()["models"]
    (bucket,) = (bucket for bucket in model["buckets"] if bucket["region"] == "Branching")
    catalogue.remove_bucket(model["model_hash"], bucket["id"])
    for job in (toy(), Compiled(store, TwoKinds(), dynamic=False, freeze_after_warmup=True)()):
        assert job.run["summary"] == "partly compiled (50%): frozen, and Branching has no build"
        assert job.reasons == "Branching ran uncompiled: the model is frozen, and its build was removed."
        assert job.run["advice"] == "To build it, run it once with freeze off."
    assert Compiled(store, TwoKinds(), dynamic=False)().reasons == "Branching was built again: its build was removed."
