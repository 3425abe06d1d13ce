"""A block that is no graph as a whole does what eager does, in eager's order, and its pieces are compiled."""

import pytest
import torch
from support import relative_error
from support.toys import NEVER_BUILD, WIDTH, Block, Compiled, Toy, toy_inputs
from support.versions import batch_like_1, needs_lines

pytestmark = pytest.mark.graph_backend


@torch.compiler.disable
def every_other_token(x):
    return x[:, ::2].repeat_interleave(2, 1)[:, : x.shape[1]]


class Breaks(Block):
    def forward(self, x, context):
        batch, tokens, _ = x.shape
        y = every_other_token(torch.tanh(self.up(x)) * self.gain)
        return x + self.down(y * y).view(batch, tokens, -1)


class Counts(Block):
    calls = 0

    def forward(self, x, context):
        y = self.mix(x, context)
        self.calls += 1
        return x + y * self.calls


def note(notes, x):
    notes["seen"] = True
    return x.sin() * 2


class LooksAtWhatItHasNoted(Block):
    """The branch must not be decided ahead of the call."""

    def forward(self, x, context):
        notes = {}
        y = note(notes, x) + self.mix(x, context)
        if "seen" in notes:
            y = y * 3 + x
        return every_other_token(y)


class ReadsBeforeACall(Block):
    def raised(self, x):
        self.gain = self.gain * 2
        return x.cos()

    def forward(self, x, context):
        return self.gain * self.raised(x) + self.mix(x, context)


class WritesThroughAView(Block):
    def forward(self, x, context):
        x = (x * 2).mT
        half = x[:, :4]
        y = self.mix(x.mT, context) + half.sum()
        every_other_token(y)
        x.add_(1)
        every_other_token(y)
        return y * half.mean() + 1


class MakesACopy(Block):
    def forward(self, x, context):
        kept = every_other_token(x).mT
        own = kept.contiguous()
        y = self.mix(x, context) * own.mean()
        every_other_token(y)
        own.zero_()
        return y + kept.mT * 2


class Inherits(Breaks):
    def forward(self, x, context):
        def twice(y):
            return y * 2 + shift

        shift = context.mean()
        x = twice(super().forward(x, context))
        for _ in range(2):
            y = x.tanh()
            x = x + y
            del y
        return x


WITH_EFFECTS = [pytest.param(block, marks=needs_lines) for block in (Counts, LooksAtWhatItHasNoted, ReadsBeforeACall)]
TRICKY = [Breaks, WritesThroughAView, MakesACopy, Inherits, *WITH_EFFECTS]


@pytest.mark.parametrize("block", TRICKY)
def test_it_gives_eagers_result_from_compiled_pieces(store, block):
    toy = Compiled(store, Toy(block), verify=False)
    jobs = [toy(), toy(), toy(batch_like_1(2), 9)]
    assert [(job.compiled, job.run["in_pieces"]) for job in jobs] == [(True, True)] * 3, jobs[-1].reasons
    assert jobs[-1].builds == 0


@pytest.mark.parametrize("block", TRICKY)
def test_so_it_does_while_no_piece_has_a_build(store, block):
    Compiled(store, Toy(block))()
    job = Compiled(store, Toy(block), **NEVER_BUILD)(tokens=1)  # which has graphs of its own
    assert (job.run["in_pieces"], job.eager) == (True, True)


@pytest.mark.inductor
@pytest.mark.vectorised
def test_a_frozen_restart_finds_the_pieces_with_no_trace(store):
    first = Compiled(store, Toy(Breaks), freeze_after_warmup=True)()
    assert (first.builds, first.run["compiled_calls"], first.run["eager_calls"]) == (2, 2, 0)
    assert "Breaks runs in pieces, around what cannot be compiled: torch cannot trace it" in first.reasons
    job = Compiled(store, Toy(Breaks), freeze_after_warmup=True)(batch_like_1(3), 11)
    assert (job.run["frozen"], job.compiled, job.builds, job.traces) == (True, True, 0, 0)


def test_a_function_whose_file_has_changed_is_not_taken_apart(store, tmp_path, monkeypatch):
    source = "from support.toys import *\nclass Edited(Block):\n def forward(self, x, context):\n"
    source += "  torch._dynamo.graph_break()\n  return x + self.mix(x, context) * {}\n"
    (file := tmp_path / "edited.py").write_text(source.format(2))
    monkeypatch.syspath_prepend(tmp_path)
    block = __import__("edited").Edited
    file.write_text(source.format(300))
    job = Compiled(store, Toy(block))()
    assert (job.eager, "torch cannot trace it" in job.reasons) == (True, True)


class Sizes:
    __slots__ = ("rows", "scale")

    def __init__(self, rows):
        self.rows, self.scale = rows, torch.randn(1, rows, WIDTH)


class TakesAnObject(Block):
    def forward(self, x, context, sizes):
        return x + self.mix(x, context) * sizes.scale.repeat_interleave(x.shape[1] // sizes.rows, 1)


def test_the_tensors_and_sizes_in_a_plain_object_are_arguments(store):
    toy = Compiled(store, Toy(TakesAnObject))
    jobs = [toy(tokens=tokens, sizes=Sizes(rows)) for tokens, rows in ((6, 3), (20, 5), (14, 2))]
    assert [(job.builds, job.compiled, job.run["in_pieces"]) for job in jobs] == [
        (1, True, False),
        *[(0, True, False)] * 2,
    ]


class TakesAFunction(Block):
    def forward(self, x, context, shifted):
        return x + shifted(self.mix(x, context))


def shifting(table, rows):
    return lambda y: y + table.repeat_interleave(y.shape[1] // rows, 1)


def scaling(table, rows):
    return lambda y: y * table.repeat_interleave(y.shape[1] // rows, 1)


def with_table(make, rows, batch=1):
    return make(torch.randn(batch, rows, WIDTH), rows)


@pytest.mark.inductor
def test_so_are_those_in_a_closure_and_its_code_counts(store):
    toy, sizes = Compiled(store, Toy(TakesAFunction)), ((6, 3), (20, 5), (20, 5), (14, 2))
    jobs = [toy(tokens=tokens, shifted=with_table(shifting, rows)) for tokens, rows in sizes]
    assert [(job.builds, job.traces, job.compiled, job.run["in_pieces"]) for job in jobs] == [
        (1, 1, True, False),
        *[(0, 0, True, False)] * 3,
    ]
    restarted = Compiled(store, Toy(TakesAFunction), **NEVER_BUILD)
    with restarted.handle.run():  # so the later calls meet an open lane
        for make in (shifting, shifting, scaling):
            job = restarted(shifted=with_table(make, 3))
    assert (job.run["compiled_calls"], job.run["eager_calls"], job.builds) == (4, 2, 0)


def test_a_closure_that_keeps_state_runs_live(store):
    def counting(table):
        calls = 0

        def shifted(y):
            nonlocal calls
            calls += 1
            return y + table * calls

        return shifted

    toy, (x, context), table = Compiled(store, Toy(TakesAFunction)), toy_inputs(), torch.randn(WIDTH)
    with torch.no_grad():
        results = [model(x, context, shifted=counting(table)) for model in (toy.model, toy.eager)]
    (run,) = toy.handle.report()["runs"]
    assert (relative_error(*results) < 1e-5, run["in_pieces"], run["eager_calls"]) == (True, True, 0)
