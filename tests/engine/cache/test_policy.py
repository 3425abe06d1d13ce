"""Each toggle does what it says, in builds."""

import pytest
import torch
from support.toys import WIDTH, Block, Compiled, Toy
from support.versions import BACKED, UNBACKED, batch_like_1, needs_unbacked

from shape_cache.compiler import versions

pytestmark = pytest.mark.graph_backend


@pytest.mark.parametrize(
    ("dynamic", "unbacked", "builds"),
    [
        (True, True, [1, 0, BACKED, 0, 0]),
        (True, False, [1, 0, 1, 0, 0]),
        (False, True, [1, 1, BACKED, BACKED, 0]),
        (False, False, [1, 1, 1, 1, 0]),
    ],
)
def test_what_one_bucket_covers(store, dynamic, unbacked, builds):
    toy = Compiled(store, dynamic=dynamic, unbacked=unbacked)
    jobs = [toy(batch, tokens) for batch, tokens in ((1, 6), (1, 9), (2, 6), (3, 6), (1, 6))]
    assert [job.builds for job in jobs] == [job.run["built"] for job in jobs] == builds
    assert all(job.compiled for job in jobs)


@needs_unbacked
@pytest.mark.inductor
def test_an_unbacked_bucket_built_above_batch_1_covers_batch_1(store):
    toy = Compiled(store)
    assert [toy(batch).builds for batch in (3, 2, 1)] == [1, 0, 0]


@pytest.mark.parametrize("tokens", [4, WIDTH], ids=["as many as the prompt", "as many as the features"])
def test_sizes_equal_by_chance_are_tied_only_by_duck_shape(store, tokens):
    plain, duck = Compiled(store / "plain"), Compiled(store / "duck", duck_shape=True)
    assert [plain(tokens=tokens).builds, plain(tokens=9).builds] == [1, 0]
    assert duck(tokens=tokens).builds == 1
    apart = duck(tokens=9)
    assert apart.builds == 1
    assert "the token count of x is 9 and the " in apart.reasons
    assert "built with the two tied (duck_shape is on)" in apart.reasons


def test_a_duck_bucket_is_restored_at_sizes_that_are_equal_by_chance(store):
    Compiled(store, duck_shape=True)(tokens=6, prompt=4)
    job = Compiled(store, duck_shape=True)(tokens=5, prompt=5)
    assert (job.builds, job.run["restored"], job.compiled) == (0, 1, True)


@pytest.mark.inductor  # which could ask about a size that the trace has not
def test_a_size_of_1_is_built_apart_unless_size_oblivious(warm_store):
    single = Compiled(warm_store)(tokens=1)
    assert single.builds == 1
    assert "the token count of x is 1; it was built for 2 or more" in single.reasons
    oblivious = Compiled(warm_store, size_oblivious=True)
    jobs = [oblivious(tokens=6), oblivious(tokens=1)]
    # Torch 2.9 traces without the question, but its Inductor then asks whether a size is 1.
    assert [(job.builds, job.compiled) for job in jobs] == [(1, True), (int(torch.__version__ < "2.10"), True)]


def test_scope_whole_makes_one_call_of_one_graph(warm_store):
    whole = Compiled(warm_store, scope="whole")
    jobs = [whole(), whole(batch_like_1(2), 9)]
    assert [(job.builds, job.run["compiled_calls"]) for job in jobs] == [(1, 1), (0, 1)]
    assert Compiled(warm_store)().run["compiled_calls"] == 2


@pytest.mark.inductor
@pytest.mark.parametrize(("mode", "tuned"), [("default", False), ("max-autotune", True)])
def test_mode_reaches_inductor_without_cuda_graphs(store, monkeypatch, mode, tuned):
    from torch._inductor import config, graph

    seen, codegen = [], graph.GraphLowering.codegen

    def watched(self):
        seen.append((config.max_autotune, config.triton.cudagraphs))
        return codegen(self)

    monkeypatch.setattr(graph.GraphLowering, "codegen", watched)
    assert Compiled(store, mode=mode)().compiled
    assert seen == [(tuned, False)]


@pytest.mark.parametrize(
    "settings",
    [
        {"freeze_after_warmup": True, "warmup_runs": 5, "on_miss": "error"},
        {"max_graphs": 1, "background": False, "verify": False},
        {"duck_shape": True, "size_oblivious": True},  # they act only with `dynamic`
    ],
)
def test_other_settings_keep_what_is_warm(static_store, settings):
    job = Compiled(static_store, dynamic=False, unbacked=False, **settings)()
    assert (job.builds, job.compiled) == (0, True)


class BranchesOnBatch(Block):
    def forward(self, x, context):
        return x + self.mix(x, context) * (2 if x.shape[0] == 1 else 3)


class SqueezesBatch(Block):
    def forward(self, x, context):
        return x + self.mix(x, context).squeeze(0).softmax(0)


@needs_unbacked
@pytest.mark.parametrize("block", [BranchesOnBatch, SqueezesBatch])
def test_a_model_that_cannot_take_an_unbacked_batch_gets_a_backed_one(store, block):
    toy = Compiled(store, Toy(block), verify=False)
    jobs = [toy(batch) for batch in (2, 3, 1)]
    assert [(job.builds, job.compiled) for job in jobs] == [(1, True), (0, True), (1, True)]
    assert f"{block.__name__} is built once for batch 1" in jobs[0].reasons
    assert "test_policy.py" in jobs[0].reasons
    assert "batch is 1; it was built for 2 or more" in jobs[2].reasons
    assert "is built once for batch 1" in Compiled(store, Toy(block))(2).reasons


def test_the_tests_expect_an_unbacked_batch_exactly_where_there_is_one():
    assert (versions.unbacked_obstacle(1) is None) == UNBACKED


def test_an_older_torch_gets_a_backed_batch(store, monkeypatch):
    def mark_unbacked(t, index, hint_override=None, strict=False, specialize_on=None):  # as in torch 2.9
        pytest.fail("it cannot bound the size")

    monkeypatch.setattr(torch._dynamo.decorators, "mark_unbacked", mark_unbacked)
    monkeypatch.setattr(versions, "_can_bound_unbacked", versions._can_bound_unbacked.__wrapped__)
    toy = Compiled(store)
    jobs = [toy(1), toy(2)]
    assert [(job.builds, job.compiled) for job in jobs] == [(1, True), (1, True)]
    (reason,) = jobs[0].run["reasons"]
    assert "is built once for batch 1" in reason
    assert f"torch {torch.__version__} cannot" in reason


class Positioned(Block):
    def forward(self, x, context, **table):
        return x + self.mix(x * sum(table.values()), context)


class WithTables(Toy):
    def forward(self, x, context):
        return super().forward(x, context, freqs=x.cos(), unheard_of=torch.ones(1, *x.shape[1:]).cumsum(1))


class HostsModel(WithTables):
    """Only a host's own models are run to see what follows the batch."""

    __module__ = "diffusers.models"


def test_in_a_hosts_model_what_follows_the_batch_is_observed_whatever_its_name(store):
    toy = Compiled(store, HostsModel(Positioned))
    assert [(job.builds, job.compiled) for job in map(toy, (1, 2, 3))] == [(1, True), (BACKED, True), (0, True)]


def test_in_another_model_a_tensor_that_is_broadcast_over_the_batch_is_learnt(store):
    toy = Compiled(store, Toy(Positioned))
    jobs = [toy(batch, freqs=torch.randn(1, 6, WIDTH)) for batch in (1, 2, 3, 1)]
    assert [job.builds for job in jobs] == [1, 1, 0, 0]
    assert all(job.compiled for job in jobs)


class Folded(Block):
    def forward(self, x, context, rows):
        return x + self.mix(x, context).unflatten(1, (rows, -1)).softmax(1).flatten(1, 2)


@pytest.mark.inductor
def test_an_integer_argument_is_a_size_and_its_conditions_are_stored(store):
    toy = Compiled(store, Toy(Folded))
    assert [toy(tokens=6, rows=2).builds, toy(tokens=12, rows=3).builds] == [1, 0]
    job = Compiled(store, Toy(Folded))(tokens=20, rows=4)
    assert (job.builds, job.compiled) == (0, True)


class DoublesSmallBatches(Block):
    def forward(self, x, context):
        is_small = (x.shape[0] == 1) | (x.shape[0] == 2)
        return x + self.mix(x, context) * (2 if is_small else 1)


def test_a_branch_on_several_batches_goes_as_in_eager(store):
    toy = Compiled(store, Toy(DoublesSmallBatches), verify=False)
    assert [toy(batch).compiled for batch in (1, 2, 3)] == [True] * 3
