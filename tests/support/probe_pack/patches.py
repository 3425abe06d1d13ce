"""Patches of the kinds that node packs add. Most read values that change with each step and each block."""

import contextlib
import itertools
from types import MethodType
from unittest import mock

import torch

from .base import Node, around_sampling, module_of_the_pack


def _varying(strength, options):
    return strength + float(options["sigmas"][0].clamp(max=1)) + options["block_index"] / 4


def _overridden(model, override):
    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


class AttentionOverride(Node):
    def run(self, model, strength=1.0):
        def override(function, *args, **kwargs):
            return function(*args, **kwargs) * _varying(strength, kwargs["transformer_options"])

        return (_overridden(model, override),)


class CachedAttention(Node):
    """Hands back a tensor that it keeps, as step caches do, which a graph must not then use as a buffer."""

    def run(self, model, strength=1.0):
        kept = {}

        def override(function, *args, **kwargs):
            options = kwargs["transformer_options"]
            block = options["block_type"], options["block_index"], args[1].shape
            if options["sigmas"][0] == options["sample_sigmas"][0]:
                kept[block] = function(*args, **kwargs), args[2]
            result, values = kept[block]
            return result + values.mean() if options["block_index"] % 2 else result

        return (_overridden(model, override),)


class AttentionOutputPatch(Node):
    """Scales the image's part of the attention in place, as normalised attention guidance does."""

    def run(self, model, strength=1.0):
        def patch(attention, options):
            start, end = options.get("img_slice", (0, None))
            attention[:, start:end] *= _varying(strength, options)
            return attention

        model = model.clone()
        model.set_model_attn1_output_patch(patch)
        return (model,)


class QueryPatch(Node):
    """For Flux."""

    def run(self, model, strength=1.0):
        model = model.clone()
        model.set_model_attn1_patch(lambda q, k, v, extra_options, **_: {"q": q * _varying(strength, extra_options)})
        return (model,)


class ContextPatch(Node):
    """For a UNet. It changes the number of tokens."""

    def run(self, model, strength=1.0):
        model = model.clone()
        model.set_model_attn2_patch(lambda n, keys, values, options: (n, keys[:, ::2], values[:, ::2] * strength))
        return (model,)


class MiddlePatch(Node):
    """For a UNet."""

    def run(self, model, strength=1.0):
        model = model.clone()
        model.set_model_patch(lambda x, options: x * _varying(strength, options), "middle_patch")
        return (model,)


class ReplacedAttention(Node):
    """For a UNet, as image adapters and attention guidance do it. The first patch leaves a value for the second."""

    def run(self, model, strength=1.0):
        from comfy.ldm.modules.attention import attention_basic

        def skip(q, k, v, options):
            assert "patches_replace" not in options
            options["kept"] = v
            return v * options["dim_head"] / 8

        def adapt(q, k, v, options):
            result = attention_basic(q, k, v, options["n_heads"], attn_precision=options["attn_precision"])
            return result * _varying(strength, options) + options.get("kept", 0)

        model = model.clone()
        model.set_model_attn1_replace(skip, "middle", 0)
        model.set_model_attn2_replace(adapt, "middle", 0, 0)
        model.set_model_attn2_replace(adapt, "output", 1, 0)
        return (model,)


class BlockPatch(Node):
    """For Flux: wraps one block, and skips another."""

    def run(self, model, strength=1.0):
        def wrap(arguments, extra):
            result = extra["original_block"](arguments)
            return {**result, "img": result["img"] * _varying(strength, arguments["transformer_options"])}

        model = model.clone()
        model.set_model_patch_replace(wrap, "dit", "double_block", 1)
        model.set_model_patch_replace(lambda arguments, extra: arguments, "dit", "single_block", 2)
        return (model,)


class ModelWrapper(Node):
    def run(self, model, strength=1.0):
        model = model.clone()
        model.set_model_unet_function_wrapper(
            lambda apply_model, call: apply_model(call["input"] * strength, call["timestep"], **call["c"])
        )
        return (model,)


class StepCache(Node):
    """Replaces Flux's inner forward by one that keeps state on the model, and reuses the last result on odd steps."""

    def run(self, model, strength=1.0):
        def forward(self, *args, **kwargs):
            options = kwargs.get("transformer_options", args[-1])
            self.step = 0 if options["sigmas"][0] == options["sample_sigmas"][0] else self.step + 1
            if self.step % 2 == 0:
                self.last = type(self).forward_orig(self, *args, **kwargs)
            return self.last * strength

        model = model.clone()
        model.add_object_patch("diffusion_model.forward_orig", MethodType(forward, model.model.diffusion_model))
        return (model,)


class ReplacedPart(Node):
    """Swaps one Flux block's feed-forward, or only its `forward`, for one with a strength."""

    def run(self, model, strength=1.0, method=False):
        path = "diffusion_model.double_blocks.1.img_mlp"
        part, model = model.get_model_object(path), model.clone()

        class Scaled(torch.nn.Sequential):
            def forward(self, x):
                return torch.nn.Sequential.forward(self, x) * strength

        scaled = Scaled(*part)
        model.add_object_patch(*((f"{path}.forward", scaled.forward) if method else (path, scaled)))
        return (model,)


class ReplacedCrossAttention(Node):
    """For Wan."""

    def run(self, model, strength=1.0):
        def forward(attention, *args, **kwargs):
            return type(attention).forward(attention, *args, **kwargs) * strength

        model = model.clone()
        for index, block in enumerate(model.model.diffusion_model.blocks):
            path = f"diffusion_model.blocks.{index}.cross_attn.forward"
            model.add_object_patch(path, MethodType(forward, block.cross_attn))
        return (model,)


class TorchHook(Node):
    """A forward hook on one module, for the length of the job."""

    def run(self, model, strength=1.0, path=""):
        def hooked(patcher):
            module = patcher.model.diffusion_model.get_submodule(path)
            return module.register_forward_hook(lambda module, inputs, output: output * strength)

        return (around_sampling(model, hooked),)


class Stateful(Node):
    """Flux patches of four kinds, each of whose results depends on how often it has run and on torch's generator."""

    def run(self, model, strength=1.0):
        calls = {}

        def changed(name, tensor):
            return tensor * (1 + next(calls.setdefault(name, itertools.count())) / 10 + torch.rand(()) / 10)

        def hooked(patcher):
            calls.clear()
            layer = patcher.model.diffusion_model.double_blocks[0].txt_attn.proj
            return layer.register_forward_hook(lambda layer, inputs, output: changed("hook", output))

        model = _overridden(model, lambda function, *args, **kwargs: changed("override", function(*args, **kwargs)))
        model.set_model_attn1_output_patch(lambda attention, options: changed("output", attention))
        model.add_weight_wrapper("diffusion_model.single_blocks.0.linear2.weight", lambda w: changed("weight", w))
        return (around_sampling(model, hooked),)


class StatefulAndUnfit(Node):
    """In each of Wan's blocks, three patches that count their calls. A later one gives what no graph can go on with."""

    def run(self, model, unfit="", block=0, room=2**28):
        """`room` is the bytes of their results that may stay on the device."""
        calls, resuming = {}, module_of_the_pack("resuming")

        def changed(name, tensor):
            return tensor * (1 + next(calls.setdefault(name, itertools.count())) / 10)

        @contextlib.contextmanager
        def hooked(patcher):
            calls.clear()
            blocks = patcher.model.diffusion_model.blocks
            with contextlib.ExitStack() as stack:
                stack.enter_context(mock.patch.object(resuming, "DEVICE_BYTES", room))
                for layer in (each.self_attn.o for each in blocks):
                    stack.enter_context(layer.register_forward_hook(lambda *given: changed("hook", given[-1])))
                if unfit == "shape":
                    hook = blocks[block].ffn[2].register_forward_hook(lambda *got: changed("unfit", got[-1][:, :1]))
                else:
                    hook = blocks[block].cross_attn.k.register_forward_pre_hook(lambda _, x: x[0].mul_(0.5))
                stack.enter_context(hook)
                yield

        model = _overridden(model, lambda function, *args, **kwargs: changed("override", function(*args, **kwargs)))
        model.add_weight_wrapper(f"diffusion_model.blocks.{block}.self_attn.v.weight", lambda w: changed("weight", w))
        return (around_sampling(model, hooked),)


class UnfitCrossAttention(Node):
    """For Wan's last block. Its cross-attention gives one token, and is called just as the self-attention is.

    It counts all its calls, so that one too many changes the picture.
    """

    def run(self, model):
        def override(function, q, k, *args, **kwargs):
            number = next(calls)
            result = function(q, k, *args, **kwargs) * (1 + number / 10)
            return result[:, :1] if number % 6 == 5 else result

        calls = None

        @contextlib.contextmanager
        def counting(_):
            nonlocal calls
            calls = itertools.count()
            yield

        return (around_sampling(_overridden(model, override), counting),)


class Autocast(Node):
    def run(self, model, strength=1.0):
        def under_autocast(apply_model, call):
            with torch.autocast("cpu", torch.bfloat16):
                return apply_model(call["input"], call["timestep"], **call["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(under_autocast)
        return (model,)


class OverwriteLayerInput(Node):
    """Scales the input of Wan's query projection in place, which its key and value projections read after it."""

    def run(self, model, strength=1.0):
        layer = model.get_model_object("diffusion_model.blocks.1.self_attn.q")
        model = model.clone()
        model.add_object_patch(
            "diffusion_model.blocks.1.self_attn.q.forward", lambda x: type(layer).forward(layer, x.mul_(strength))
        )
        return (model,)


class CompiledObjects(Node):
    """Swaps in `torch.compile`d modules, as some compile nodes do. The backend generates no code."""

    def run(self, model, path=""):
        model = model.clone()
        model.add_object_patch(path, torch.compile(model.get_model_object(path), backend="eager"))
        return (model,)


class AssignedAttention(Node):
    """Assigns Flux an attention function that knows no override, as some packs do when they are imported."""

    def run(self, model):
        from comfy.ldm.flux import math

        return (
            around_sampling(
                model, lambda _: mock.patch.object(math, "optimized_attention", math.optimized_attention.__wrapped__)
            ),
        )
