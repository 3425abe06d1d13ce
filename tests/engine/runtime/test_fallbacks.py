"""Whatever fails, the job finishes with eager's result and the report says why."""

import itertools

import pytest
import torch
from support.toys import Block, Compiled, Overwrites, Toy, spoil
from support.versions import needs_lines, needs_unbacked
from torch._inductor.select_algorithm import extern_kernels

from shape_cache.cache.region import SPARE_TRACES


class Breaks(Block):
    def forward(self, x, context):
        if self.gain:
            torch._dynamo.graph_break()
        return x + self.mix(x, context)


class Counts(Block):
    calls = 0

    def forward(self, x, context):
        self.calls += 1
        return x + self.mix(x, context) * self.calls


class Averages(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("total", torch.zeros(width))

    def forward(self, x, context):
        self.total.add_(x.mean((0, 1)))
        return x + self.mix(x, context) + self.total


class Appends(Block):
    def forward(self, x, context, seen):
        seen.append(x)
        return x + self.mix(x, context) * len(seen)


@torch.compiler.allow_in_graph
def unguarded(x):
    return x * 2


class CallsUnguarded(Block):
    def forward(self, x, context):
        return x + unguarded(self.mix(x, context))


class Ignores(Block):
    def forward(self, x, context, extra):
        return super().forward(x, context)


ENDLESS = {}
ENDLESS["itself"] = ENDLESS


@pytest.mark.parametrize(
    ("block", "extra", "reason"),
    [
        (Ignores, {"extra": ENDLESS}, "an error came up on the way to its build (RecursionError"),
        (Ignores, {"extra": torch.ones(1).expand(2**15, 2**15)}, "extra is broadcast to a size"),
        (Averages, {}, "it changes block.total when it runs"),
    ],
)
def test_a_block_that_is_no_pure_graph_runs_eagerly_and_is_not_traced_again(store, block, extra, reason):
    toy = Compiled(store, Toy(block))
    jobs = [toy(**extra) for _ in range(3)]
    assert all(job.eager and not job.builds and reason in job.reasons for job in jobs)
    assert jobs[-1].traces == 0


@pytest.mark.graph_backend
@pytest.mark.parametrize(
    ("block", "extra", "reason"),
    [
        (CallsUnguarded, {}, "it calls unguarded, which torch was told not to look into"),
        (Breaks, {}, "torch cannot trace it as one graph"),
        pytest.param(Counts, {}, "it changes block.calls when it runs", marks=needs_lines),
        pytest.param(Appends, {"seen": []}, "it changes seen when it runs", marks=needs_lines),
    ],
)
def test_one_with_a_line_that_is_none_runs_in_pieces_and_says_why(store, block, extra, reason):
    toy = Compiled(store, Toy(block))
    jobs = [toy(**extra) for _ in range(3)]
    assert all(job.run["compiled_calls"] and job.run["in_pieces"] and reason in job.reasons for job in jobs)
    assert jobs[-1].builds == 0


def test_a_block_compiles_once_its_untraceable_hook_is_gone(warm_store):
    toy = Compiled(warm_store)
    hooks = [block.up.register_forward_hook(lambda *_: torch._dynamo.graph_break()) for block in toy.both()]
    assert toy().run["in_pieces"]
    for hook in hooks:
        hook.remove()
    job = toy()
    assert (job.compiled, job.run["in_pieces"]) == (True, False)


@pytest.mark.graph_backend
def test_a_wrong_call_raises_eagers_error_and_harms_no_later_call(store):
    toy = Compiled(store)
    for width in (3, 5, 7):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), torch.no_grad():
            toy.model(torch.randn(1, 6, width), torch.randn(1, 4, width))
    assert toy().compiled


@pytest.mark.graph_backend
def test_a_block_whose_guards_always_fail_is_not_traced_for_ever(store):
    class Stepped(Block):
        step = 0

        def forward(self, x, context):
            return x + self.mix(x, context) if self.step >= 0 else x

    toy = Compiled(store, Toy(Stepped))
    jobs = []
    for step in range(SPARE_TRACES + 3):
        for block in toy.both():
            block.step = step
        jobs.append(toy())
    assert sum(job.builds for job in jobs) == 1
    assert (jobs[-1].traces, jobs[-1].eager) == (0, True)
    assert "keeps changing" in jobs[-1].reasons


@pytest.mark.graph_backend
def test_a_graph_break_costs_no_build_and_no_trace_when_frozen(store):
    model = Toy()
    model.stack.append(Breaks())
    toy = Compiled(store, model, freeze_after_warmup=True, max_graphs=1)
    jobs = [toy(tokens=tokens) for tokens in (6, 7, 8)]
    assert [(job.builds, job.run["compiled_calls"], job.run["eager_calls"]) for job in jobs] == [
        (2, 3, 0),
        *[(0, 3, 0)] * 2,
    ]
    assert [(job.run["frozen"], job.traces) for job in jobs[1:]] == [(True, 0)] * 2
    assert (
        "Breaks runs in pieces, around what cannot be compiled: torch cannot trace it as one graph" in jobs[0].reasons
    )


def test_torch_compile_switched_off(store):
    with torch.compiler.set_stance("force_eager"):
        job = Compiled(store)()
    assert job.eager
    assert "torch.compile is switched off" in job.reasons


@pytest.mark.parametrize("when", ["in the last product", "after its last kernel, at a new size"])
@pytest.mark.parametrize("block", [0, 1])
def test_a_bucket_that_fails_late_leaves_its_inputs_as_they_were(overwriting_store, monkeypatch, when, block):
    toy, products = Compiled(overwriting_store, Toy(Overwrites)), itertools.count(1)
    toy()

    def product(*args, real=extern_kernels.addmm, **kwargs):
        return 1 / 0 if next(products) == 2 + 2 * block else real(*args, **kwargs)

    with monkeypatch.context() as patch:
        if when == "in the last product":
            patch.setattr(extern_kernels, "addmm", product)
            job = toy()
            assert (job.run["compiled_calls"], job.run["eager_calls"]) == (block, 2 - block)
        else:
            spoil(patch, lambda results: 1 / 0)
            job = toy(tokens=7 + block)
            assert job.eager
    assert "its build failed when it ran (ZeroDivisionError" in job.reasons
    assert toy().compiled


@pytest.mark.parametrize("stage", ["build", "run"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_cancel_and_out_of_memory_pass_through(store, monkeypatch, stage, error):
    def fail(*arguments):
        raise error

    toy = Compiled(store)
    with monkeypatch.context() as patch:
        patch.setattr("torch._inductor.graph.GraphLowering.codegen", fail) if stage == "build" else spoil(patch, fail)
        with pytest.raises(error):
            toy()
    assert toy().compiled


@needs_unbacked
def test_an_unbacked_bucket_that_cannot_run_gives_way_to_a_backed_one(store, monkeypatch):
    toy = Compiled(store)
    failures = [AssertionError("wrong stride")]

    def fail_once(results):
        if failures:
            raise failures.pop()
        return results

    spoil(monkeypatch, fail_once)
    first, second = toy(), toy()
    assert first.builds == 2
    assert "is built once for batch 1" in first.reasons
    assert "wrong stride" in first.reasons
    assert (second.builds, second.compiled) == (0, True)


@needs_unbacked
def test_an_unbacked_bucket_that_is_wrong_at_batch_1_gives_way_to_backed_ones(store, monkeypatch):
    toy = Compiled(store)
    assert toy(2).builds == 1
    with monkeypatch.context() as patch:
        (bucket,) = (bucket for region in toy.regions() for bucket in region.buckets)
        right = bucket.program._call
        patch.setattr(bucket.program, "_call", lambda *given: [result * 2 for result in right(*given)])
        assert "is built once for batch 1" in toy(1).reasons
    assert [(job.builds, job.compiled) for job in (toy(1), toy(2), toy(3))] == [(0, True), (1, True), (0, True)]
