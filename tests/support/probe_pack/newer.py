"""What the blocks of ComfyUI after 0.33 do that none in 0.33 does, each on a small model of its own."""

import contextlib
from unittest import mock

import torch
from torch import nn

from .base import Node, around_sampling, randomise
from .families import TEXT_WIDTH
from .models import config_of, patcher_of

LIMIT = 4000  # elements, above which one block modulates in place


class Choice(nn.Module):
    """A checkpoint's choice of attention."""

    function = None


def attend(q, k, v, transformer_options, preferred_attention=None):
    """An override comes before the checkpoint's choice, and is not told of it."""
    from comfy.ldm.modules import attention

    if (
        preferred_attention
        and preferred_attention.function
        and "optimized_attention_override" not in transformer_options
    ):
        return preferred_attention.function(q, k, v)
    return attention.optimized_attention(q, k, v, 2, transformer_options=transformer_options)


def cast_and_multiply(linear, x):
    """As with fp16 accumulation."""
    from comfy import ops

    weight, bias, stream = ops.cast_bias_weight(linear, x, offloadable=True)
    result = nn.functional.linear(nn.functional.gelu(x), weight, bias)
    ops.uncast_bias_weight(linear, weight, bias, stream)
    return result


@contextlib.contextmanager
def cast_weight(norm, x):
    from comfy import ops

    with ops.CastBiasWeightContext(norm, x, offloadable=True) as pair:
        yield pair


class LaterBlock(nn.Module):
    def __init__(self, change, operations):
        super().__init__()
        self.change, self.choice, self.norm = change, Choice(), operations.RMSNorm(32)
        self.qkv, self.up, self.down = operations.Linear(32, 96), operations.Linear(32, 64), operations.Linear(64, 32)

    def forward(self, x, scale, attention, transformer_options):
        if self.change == "a branch on size" and x.numel() >= LIMIT:
            y = self.norm(x).mul_(1 + scale)
        else:
            y = self.norm(x) * (1 + scale)
        q, k, v = self.qkv(y).chunk(3, -1)
        if attention is None:
            y = attend(q, k, v, transformer_options, preferred_attention=self.choice)
        else:
            y = attention(q, k, v)
        x = x + y * scale
        if self.change == "a norm's cast_weight":
            with self.norm.cast_weight(x) as (weight, _):
                y = nn.functional.rms_norm(x, (32,), weight)
        else:
            y = x
        if self.change == "a layer's weight is cast":
            return x + cast_and_multiply(self.down, self.up(y)) * scale
        return x + self.down(nn.functional.gelu(self.up(y))) * scale


class Later(nn.Module):
    dtype = torch.float32

    def __init__(self, change, operations):
        super().__init__()
        self.change, self.words = change, operations.Linear(TEXT_WIDTH, 32)
        self.enter, self.leave = operations.Linear(16, 32), operations.Linear(32, 16)
        self.blocks = nn.ModuleList(LaterBlock(change, operations) for _ in range(2))

    def forward(self, x, timestep, context, transformer_options, **_):
        pixels, words, cache = self.enter(x.flatten(2).mT), self.words(context), []

        def with_cached_prompt(q, k, v):
            cache.append(k)
            return attend(q, torch.cat([words, k], 1), torch.cat([words, v], 1), transformer_options) / len(cache)

        attention = with_cached_prompt if self.change == "attention in a closure" else None
        for block in self.blocks:
            pixels = block(pixels, words.mean(1, keepdim=True), attention, transformer_options=transformer_options)
        return self.leave(pixels).mT.reshape(x.shape)


class LaterModel(Node):
    def run(self, family="", change=""):
        from comfy import ops
        from comfy.ldm.modules import attention

        @contextlib.contextmanager
        def later_comfyui(_):
            with (
                mock.patch.object(attention, "ComfyAttention", Choice, create=True),
                mock.patch.object(ops.disable_weight_init.RMSNorm, "cast_weight", cast_weight, create=True),
            ):
                yield

        model = config_of("Flux", torch.float32).get_model({})
        model.diffusion_model = randomise(Later(change, ops.disable_weight_init))
        for block in model.diffusion_model.blocks if change == "a checkpoint's own attention" else ():
            block.choice.function = lambda q, k, v: v.flip(1)
        return (around_sampling(patcher_of(model.eval()), later_comfyui),)
