"""A compiled call does what the eager one does. `verify` is off, so that it hides nothing."""

import functools
import threading
from dataclasses import dataclass

import diffusers
import pytest
import torch
from support import relative_error
from support.toys import WIDTH, Block, Compiled, Overwrites, Toy, toy_inputs
from support.versions import BACKED

pytestmark = pytest.mark.vectorised
Unverified = functools.partial(Compiled, verify=False)
OFFSET = 1.0


def test_an_overwritten_input_is_overwritten_once_in_any_layout(store):
    toy = Compiled(store, Toy(Overwrites))  # with the eager run of `verify`
    layouts = [
        lambda: torch.randn(1, 6, WIDTH),
        lambda: torch.randn(1, WIDTH, 6).transpose(1, 2),
        lambda: torch.randn(1, 9, WIDTH)[:, 3:],
        lambda: torch.randn(2, 9, WIDTH)[:, :6],
    ]
    for make in layouts:
        x = make()
        context = torch.randn(x.shape[0], 4, WIDTH)
        with torch.no_grad():
            expected = toy.eager(x.clone(), context)
            assert toy.model(x, context) is x
        assert relative_error(x, expected) < 1e-4
    runs = toy.handle.report()["runs"]
    assert [(run["built"], run["compiled_calls"]) for run in runs] == [(1, 2), (0, 2), (0, 2), (BACKED, 2)]

    x = torch.randn(1, 6, WIDTH)
    job = toy.call(x, x[:, :4])
    assert job.eager
    assert "it overwrites x, which shares memory with context" in job.reasons


def test_changes_to_a_warm_model_take_effect(warm_store):
    toy = Unverified(warm_store)
    toy()
    toy.model.load_state_dict(weights := Toy().state_dict(), assign=True), toy.eager.load_state_dict(weights)
    assert (toy().builds, toy().compiled) == (0, True)

    toy.handle.freeze()
    hooks = [block.up.register_forward_hook(lambda layer, inputs, output: output * 2) for block in toy.both()]
    assert toy().eager
    for hook in hooks:
        hook.remove()
    assert toy().compiled

    for block in toy.both():
        block.down.forward = lambda x: x[..., :WIDTH]
    assert toy().eager
    for block in toy.both():
        del block.down.forward
    for block in toy.both()[::2]:
        block.gain = torch.tensor(2.0)
    assert (toy().run["compiled_calls"], toy().run["eager_calls"]) == (1, 1)


def test_a_changed_global_takes_effect(store, monkeypatch):
    class ReadsGlobal(Block):
        def forward(self, x, context):
            return x + self.mix(x, context) + OFFSET

    toy = Unverified(store, Toy(ReadsGlobal))
    toy()
    monkeypatch.setitem(globals(), "OFFSET", 5.0)
    job = toy()
    assert (job.builds, job.compiled) == (0, True)


@dataclass
class Modulation:
    scale: torch.Tensor
    shift: float


def test_nested_arguments_and_constants_survive_a_restore(store):
    class Modulated(Block):
        def forward(self, x, context, mods):
            ramp = torch.tensor([1.0, 2.0, 3.0, 5.0] * (WIDTH // 4))
            return x + self.mix(x, context) * mods[0].scale * ramp + mods[0].shift

    for restored in (0, 1):
        job = Compiled(store, Toy(Modulated))(2, 5 + restored, mods=[Modulation(torch.randn(2, 1, WIDTH), 0.5)])
        assert (job.builds, job.run["restored"], job.compiled) == (1 - restored, restored, True)


def test_autocast_has_a_bucket_of_its_own(warm_store):
    toy = Unverified(warm_store)
    with torch.autocast("cpu", torch.bfloat16):
        cast = toy.call(*toy_inputs(), bound=1e-2)
    assert (cast.builds, cast.compiled) == (1, True)
    assert (toy().builds, toy().compiled) == (0, True)


def test_gradients_are_left_to_eager(warm_store):
    toy = Unverified(warm_store)
    toy.model(*toy_inputs()).sum().backward()
    assert toy.model.stack[0].up.weight.grad is not None
    assert "gradients are being recorded" in toy.handle.report()["runs"][-1]["reasons"][0]
    toy.model.requires_grad_(False)(*toy_inputs())
    assert toy.handle.report()["runs"][-1]["compiled_calls"] == 2


def test_threads_share_one_build(store):
    toy, errors = Compiled(store), []

    def work(tokens):
        inputs = toy_inputs(tokens=tokens)
        with torch.inference_mode():
            errors.extend(relative_error(toy.model(*inputs), toy.eager(*inputs)) for _ in range(10))

    threads = [threading.Thread(target=work, args=(tokens,)) for tokens in (5, 6, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    runs = toy.handle.report()["runs"]
    assert len(errors) == 30
    assert max(errors) < 1e-4
    assert [sum(run[name] for run in runs) for name in ("built", "compiled_calls", "eager_calls")] == [1, 60, 0]


@pytest.mark.parametrize("toy", [functools.partial(Unverified, scope=scope) for scope in ("blocks", "whole")])
def test_a_model_with_no_blocks(store, toy):
    compiled = toy(store, torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2)))
    jobs = [compiled.call(torch.randn(batch, 4)) for batch in (1, 5)]
    assert [(job.builds, job.compiled) for job in jobs] == [(1, True), (BACKED, True)]


def test_a_diffusers_unet_is_built_once_for_all_sizes_and_batches(store):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=24,
    )
    compiled = Unverified(store, unet)
    jobs = [
        compiled.call(torch.randn(batch, 4, height, width), 3, torch.randn(batch, prompt, 24))
        for batch, height, width, prompt in ((1, 32, 32, 24), (2, 9, 14, 7), (3, 8, 8, 77))
    ]
    assert [(job.builds, job.compiled) for job in jobs] == [(3, True), (3 * BACKED, True), (0, True)]
    assert [bool(job.reasons) for job in jobs] == [False, bool(BACKED), False]


@torch.library.custom_op("shape_cache_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).mT.contiguous().mT


doubled.register_fake(torch.empty_like)


def test_a_custom_op_may_give_another_layout_than_it_declares(store):
    class Doubles(Block):
        def forward(self, x, context):
            return x + doubled(x).sin()

    assert Unverified(store, Toy(Doubles))().compiled
