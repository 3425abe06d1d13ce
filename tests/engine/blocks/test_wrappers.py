"""A `forward` that only wraps the block's own leaves the block whole, and runs as it would without Shape Cache."""

import copy
import functools
import inspect
import types

import pytest
import torch
from support.toys import NEVER_BUILD, Block, Compiled, Toy

from shape_cache.blocks.wrappers import is_wrapper

pytestmark = pytest.mark.graph_backend


def in_a_closure(block):
    original, calls = block.forward, 0

    def forward(*args):
        nonlocal calls
        calls += 1
        return original(*args) * calls

    return forward


def in_a_default(block):
    return lambda *args, original=block.forward: original(*args).flip(1)


def in_a_partial(block):
    return functools.partial(lambda original, x, context: original(x * 2, context), block.forward)


def unbound(block):
    original = type(block).forward
    return types.MethodType(lambda self, *args: original(self, *args) + 1, block)


def kept_on_the_block_too(block):
    block.original = block.forward
    return in_a_closure(block)


def looking_at_it(block):
    original = block.forward
    return lambda *args: original(*args[: len(inspect.signature(original).parameters)]) * original.__self__.gain


def in_three_wrappers(block):
    for wrap in (unbound, in_a_closure):
        block.forward = wrap(block)
    return torch.no_grad()(block.forward)


def wrapped(store, wrap, **settings):
    model = Toy()
    eager = copy.deepcopy(model)
    for block in (*model.stack, *eager.stack):
        block.forward = wrap(block)
    return Compiled(store, model, eager, **settings)


@pytest.mark.parametrize(
    "wrap", [in_a_closure, in_a_default, in_a_partial, unbound, kept_on_the_block_too, looking_at_it, in_three_wrappers]
)
def test_the_usual_build_serves_inside_it(warm_store, wrap):
    toy = wrapped(warm_store, wrap, **NEVER_BUILD)
    for job in (toy(), toy(), toy(tokens=9)):
        assert (job.run["compiled_calls"], job.compiled, job.run["in_pieces"], job.reasons) == (2, True, False, "")
    toy.handle.remove()
    assert toy().runs == job.runs


def test_torchs_own_compile_is_no_such_wrapper():
    block = Block()
    assert [is_wrapper(block, wrap(block.forward)) for wrap in (torch.compile, torch.no_grad())] == [False, True]


def test_one_that_takes_itself_off_leaves_the_blocks_own_forward(warm_store):
    def once(block):
        original = block.forward

        def forward(*args):
            block.forward = original
            return original(*args) * 2

        return forward

    toy = wrapped(warm_store, once, **NEVER_BUILD)
    assert toy().compiled
    toy()
    assert [block.forward.__func__ for block in toy.both()] == [Block.forward] * 4


def test_one_that_changes_what_it_calls_is_run_as_it_is(store):
    def changing(block):
        original = block.forward

        def forward(*args):
            nonlocal original
            result, original = original(*args), lambda x, context: -x
            return result

        return forward

    toy = wrapped(store, changing)
    assert [toy().eager for _ in range(3)] == [True] * 3


def test_one_that_does_without_the_forward_that_it_holds_counts_as_a_replacement(store):
    def unused(block):
        original = block.forward
        return lambda x, context: original(x, context) if x.shape[1] > 99 else x + block.mix(x, context)

    toy = wrapped(store, unused)
    assert [toy().run["compiled_calls"] for _ in range(2)] == [1, 2]  # in a plain module, a replacement is traced
