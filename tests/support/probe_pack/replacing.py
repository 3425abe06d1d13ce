"""Replaces or hooks what a compiled block skips, in a job that is well under way."""

import contextlib
import itertools
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from .base import Node, around_sampling


def _scaled(owner, name, only=object):
    """With the original's names, as `functools.wraps` leaves them."""
    original = getattr(owner, name)

    def replacement(*args, **kwargs):
        result = original(*args, **kwargs)
        return result * 1.5 if isinstance(args[0], only) else result

    for copied in ("__module__", "__name__", "__qualname__"):
        setattr(replacement, copied, getattr(original, copied))
    return mock.patch.object(owner, name, replacement)


@contextlib.contextmanager
def _set(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


def _hook(module):
    return module.register_forward_hook(lambda module, inputs, output: output * 1.5)


def _replacements(model):
    from comfy import ops

    stock, block = ops.disable_weight_init, model.single_blocks[3]
    norm, layer = block.norm.query_norm, block.linear2
    return {
        "ComfyUI's layer class": lambda: [_scaled(stock.Linear, "forward")],
        "torch's layer class": lambda: [_scaled(nn.Linear, "forward")],
        "torch's layer function": lambda: [_scaled(functional, "linear")],
        "the call of a layer": lambda: [_scaled(nn.Module, "_call_impl", nn.Linear)],
        "a layer's hook": lambda: [_hook(layer)],
        "a layer's weight": lambda: [mock.patch.dict(layer._parameters, weight=nn.Parameter(layer.weight * 1.5))],
        "a layer's cast": lambda: [
            mock.patch.dict(vars(layer), comfy_cast_weights=True),
            _scaled(layer, "forward_comfy_cast_weights"),
        ],
        "a weight's data": lambda: [_set(layer.weight, "data", layer.weight.t().mul(1.5).contiguous().t())],
        "a weight function": lambda: [_set(layer, "weight_function", [lambda weight: weight * 1.5])],
        "a layer": lambda: [_set(block, "linear2", model.single_blocks[0].linear2)],
        "the attention function": lambda: [_scaled(ops, "scaled_dot_product_attention")],
        "a part's class": lambda: [_set(block.mlp_act, "__class__", nn.Sigmoid)],
        "a block's class": lambda: [_scaled(type(block), "forward")],
        "a norm's weight": lambda: [mock.patch.dict(norm._parameters, weight=nn.Parameter(norm.weight * 3))],
        "ComfyUI's norm class": lambda: [_scaled(stock.RMSNorm, "forward")],
        "torch's norm class": lambda: [_scaled(nn.RMSNorm, "forward")],
        "a weightless norm's class": lambda: [_scaled(stock.LayerNorm, "forward")],
        "torch's norm function": lambda: [_scaled(functional, "rms_norm")],
        "a norm's cast": lambda: [
            mock.patch.dict(vars(norm), comfy_cast_weights=True),
            _scaled(norm, "forward_comfy_cast_weights"),
        ],
        "a norm's setting": lambda: [mock.patch.dict(vars(norm), eps=5.0)],
        "a part's hook": lambda: [_hook(block.mlp_act)],
        "a hook on all modules": lambda: [
            nn.modules.module.register_module_forward_hook(
                lambda module, _, output: output * 1.5 if module is block.mlp_act else None
            )
        ],
    }


class ReplacedInTheLastStep(Node):
    """For Flux."""

    def run(self, model, what=""):
        stack, denoiser = contextlib.ExitStack(), model.model.diffusion_model

        def replace(arguments, extra):
            options = arguments["transformer_options"]
            if options["sigmas"][0] == options["sample_sigmas"][-2]:
                for replacement in _replacements(denoiser)[what]():
                    stack.enter_context(replacement)
            return extra["original_block"](arguments)

        model = around_sampling(model, lambda _: stack)
        model.set_model_patch_replace(replace, "dit", "single_block", 2)
        return (model,)


class ReplacedBeforeTheSecondPass(Node):
    """For Flux."""

    def run(self, model, what=""):
        passes = itertools.count()

        @contextlib.contextmanager
        def replaced(patcher):
            with contextlib.ExitStack() as stack:
                for replacement in _replacements(patcher.model.diffusion_model)[what]() if next(passes) % 2 else ():
                    stack.enter_context(replacement)
                yield

        return (around_sampling(model, replaced),)


def _in_a_stack(blocks):
    block = blocks[1]
    layer = block.ff.net[2]
    return {
        "a layer's hook": lambda: _hook(layer),
        "a norm's data": lambda: _set(block.norm3.weight, "data", block.norm3.weight.repeat(2).mul(3)[::2]),
        "a block": lambda: mock.patch.dict(blocks._modules, {"1": blocks[0]}),
        "a block's hook": lambda: _hook(block),
        "a block's forward": lambda: _scaled(block, "forward"),
        "a block's setting": lambda: _set(block, "is_res", False),
        "a block's class": lambda: _scaled(type(block), "forward"),
    }


class ReplacedInAStack(Node):
    """For SDXL, in the fifth step. Under a Compile node it fails unless the fourth ran those blocks as a chain."""

    def run(self, model, what=""):
        transformer = model.model.diffusion_model.output_blocks[5][1]
        blocks = transformer.transformer_blocks

        @contextlib.contextmanager
        def replaced(_):
            intercepted = []

            def before(*_):
                if len(intercepted) == 4:
                    stack.enter_context(_in_a_stack(blocks)[what]())

            def after(*_):
                intercepted.append("forward" in vars(blocks[0]))

            with contextlib.ExitStack() as stack:
                stack.enter_context(transformer.norm.register_forward_pre_hook(before))
                stack.enter_context(transformer.proj_out.register_forward_pre_hook(after))
                yield
            assert not intercepted[3]

        return (around_sampling(model, replaced),)


class AttentionByPlace(Node):
    """For a UNet. It replaces the attention's class or function for the whole process, and acts in some blocks only."""

    def run(self, model, what=""):
        from comfy.ldm.modules import attention

        owner, name = (attention.CrossAttention, "forward") if what == "class" else (attention, "optimized_attention")
        original = getattr(owner, name)

        def replacement(*args, **kwargs):
            place = kwargs["transformer_options"].get("block")
            return original(*args, **kwargs) * (1.5 if place and place[0] == "output" else 1)

        return (around_sampling(model, lambda _: mock.patch.object(owner, name, replacement)),)


class FoldedActivations(Node):
    """Fails the job unless each of Wan's blocks hands its activation to the INT8 kernel, in each step."""

    def run(self, model):
        from comfy import quant_ops

        @contextlib.contextmanager
        def counting(patcher):
            with mock.patch.object(quant_ops.ck, "int8_linear", wraps=quant_ops.ck.int8_linear) as kernel:
                yield
            folded = [call for call in kernel.call_args_list if call.kwargs.get("input_act") == "gelu_tanh"]
            assert len(folded) >= 2 * len(patcher.model.diffusion_model.blocks)

        return (around_sampling(model, counting),)


class HandedOverAttention(Node):
    """An override that takes containers, as backends do that free q, k and v early. It checks that they go."""

    def run(self, model):
        from comfy.ldm.modules.attention import attention_pytorch

        def taking(*args, **kwargs):
            tensors = [container.take() for container in args[:3]]
            storages = [torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()) for x in tensors]
            result = attention_pytorch(*tensors, *args[3:], **kwargs)
            del tensors
            assert all(storage.expired() for storage in storages)
            return result

        def override(function, *args, **kwargs):
            raise AssertionError("it was given tensors")

        override.container_function, model = taking, model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)
