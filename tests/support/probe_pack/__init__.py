"""Test-only ComfyUI nodes and routes. It is installed beside the pack, and knows nothing of it."""

import ctypes
import sys
import weakref

import torch

from .counting import counts

_denoisers = weakref.WeakSet()


class Node:
    FUNCTION = "run"
    CATEGORY = "tests"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "strength": ("FLOAT", {})}}


class RandomPrompt(Node):
    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: ("INT", {}) for name in ("tokens", "width", "seed")}}

    def run(self, tokens, width, seed):
        generator = torch.Generator().manual_seed(seed)
        text, pooled = torch.randn(1, tokens, width, generator=generator), torch.randn(1, 32, generator=generator)
        return ([[text, {"pooled_output": pooled}]],)


class UntraceableWeights(Node):
    """Scales every third layer's weight in each forward, through a ctypes call as dynamic VRAM makes them."""

    def run(self, model, strength):
        def scale(weight):
            return weight * ctypes.cast(ctypes.pointer(ctypes.c_double(strength)), ctypes.POINTER(ctypes.c_double))[0]

        model = model.clone()
        keys = [key for key in model.model.state_dict() if "blocks." in key and key.endswith(".weight")]
        for key in keys[::3]:
            model.add_weight_wrapper(key, scale)
        return (model,)


class AttentionPatch(Node):
    def run(self, model, strength):
        model = model.clone()
        model.set_model_attn1_output_patch(lambda attention, options: attention * strength)
        return (model,)


class AttentionOverride(Node):
    """Reads values that change with each step and each block."""

    def run(self, model, strength):
        def override(function, *args, **kwargs):
            options = kwargs["transformer_options"]
            return function(*args, **kwargs) * (strength + float(options["sigmas"][0]) + options["block_index"] / 4)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)


class Autocast(Node):
    def run(self, model, strength):
        def under_autocast(apply_model, call):
            with torch.autocast("cpu", torch.bfloat16):
                return apply_model(call["input"], call["timestep"], **call["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(under_autocast)
        return (model,)


class CachedAttention(Node):
    """Hands back a tensor that it keeps, as step caches do, which a graph must not then use as a buffer."""

    def run(self, model, strength):
        kept = {}

        def override(function, *args, **kwargs):
            options = kwargs["transformer_options"]
            block = options["block_type"], options["block_index"], args[1].shape
            if options["sigmas"][0] == options["sample_sigmas"][0]:
                kept[block] = function(*args, **kwargs), args[2]
            result, values = kept[block]
            return result + values.mean() if options["block_index"] % 2 else result

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)


class OverwriteLayerInput(Node):
    """Scales the input of Wan's query projection in place, which its key and value projections read after it."""

    def run(self, model, strength):
        layer = model.get_model_object("diffusion_model.blocks.1.self_attn.q")
        model = model.clone()
        model.add_object_patch(
            "diffusion_model.blocks.1.self_attn.q.forward", lambda x: type(layer).forward(layer, x.mul_(strength))
        )
        return (model,)


class CancelInLayer(Node):
    """Presses cancel from inside a block, as a user could at that moment."""

    def run(self, model, strength):
        import comfy.model_management

        def cancel(weight):
            comfy.model_management.interrupt_current_processing()
            return weight

        model = model.clone()
        model.add_weight_wrapper("diffusion_model.double_blocks.0.img_attn.qkv.weight", cancel)
        return (model,)


class Watch(Node):
    def run(self, model, strength):
        _denoisers.add(model.model.diffusion_model)
        return (model,)


class Fail(Node):
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def run(self, samples):
        raise RuntimeError("a node after the sampler failed")


def torch_settings():
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    return {
        f"{config.__name__}.{name}": value
        for config in (dynamo, autograd, inductor, shapes)
        for name, value in config.get_config_copy().items()
        if isinstance(value, (bool, int, float, str))
    }


def _outline(denoiser):
    """Where a compile node could leave something behind."""
    return list(denoiser.state_dict()), [
        (name, type(part).__qualname__, "forward" in vars(part), len(part._forward_hooks))
        for name, part in denoiser.named_modules()
    ]


if "server" in sys.modules:
    from aiohttp import web
    from server import PromptServer

    @PromptServer.instance.routes.get("/probe/counts")
    async def _counts(request):
        return web.json_response(counts())

    @PromptServer.instance.routes.get("/probe/state")
    async def _leftovers(request):
        return web.json_response({"models": [_outline(model) for model in _denoisers], "torch": torch_settings()})


NODE_CLASS_MAPPINGS = {node.__name__: node for node in Node.__subclasses__()}
