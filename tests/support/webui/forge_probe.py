"""Another extension, for the tests: it patches the UNet on request, and shows latents and counts of work."""

import functools
import gc
import itertools
import sys
from unittest import mock

import gradio
import torch
from backend.operations import ForgeOperations
from counting import counts
from modules import script_callbacks, scripts, shared

latents, calls, TORCH = [], {}, torch.__version__


def wrapper(apply_model, arguments):
    return apply_model(arguments["input"], arguments["timestep"], **arguments["c"]) * 0.9


def failing(apply_model, arguments):
    apply_model(arguments["input"], arguments["timestep"], **arguments["c"])
    raise RuntimeError("the probe fails this generation")


def failing_between_steps(unet):
    unet.set_model_sampler_post_cfg_function(lambda _: 1 / 0)


def interrupting(apply_model, arguments):
    shared.state.interrupt()
    return wrapper(apply_model, arguments)


def counting_calls(unet):
    """With a profiler, since a norm that is hooked or wrapped is no longer computed in the graph."""
    from shape_cache.runtime import dispatch

    norms = {name: getattr(ForgeOperations, name).forward for name in ("GroupNorm", "LayerNorm")}
    names = {function.__code__: name for name, function in {"the long way": dispatch.serve, **norms}.items()}
    calls.update(dict.fromkeys(names.values(), 0))

    def count(frame, event, _):
        if event == "call" and frame.f_code in names:
            calls[names[frame.f_code]] += 1

    def step(apply_model, arguments):
        sys.setprofile(count)
        try:
            return wrapper(apply_model, arguments)
        finally:
            sys.setprofile(None)

    unet.set_model_unet_function_wrapper(step)


def replacing_forward(cls, unet):
    """From the second step on, when lanes are open, and only for the UNet."""
    steps, original = itertools.count(), cls.forward

    @functools.wraps(original)
    def forward(norm, x):
        # The norms between the blocks would change the picture even if the blocks took no notice.
        return original(norm, x) * (1.5 if norm in inside else 1)

    def step(apply_model, arguments):
        with mock.patch.object(cls, "forward", forward if next(steps) else original):
            return wrapper(apply_model, arguments)

    blocks = [part for part in unet.model.modules() if type(part).__name__ in ("ResBlock", "BasicTransformerBlock")]
    inside = {part for block in blocks for part in block.modules()}
    unet.set_model_unet_function_wrapper(step)


def reading_its_place(unet):
    """On the class of attention, from the second step on."""
    from backend.nn.unet import CrossAttention

    steps, original = itertools.count(), CrossAttention.forward

    def forward(attention, x, transformer_options, **given):
        return original(attention, x, **given) * (30 if transformer_options["block"][0] == "output" else 1)

    def step(apply_model, arguments):
        with mock.patch.object(CrossAttention, "forward", forward if next(steps) else original):
            return wrapper(apply_model, arguments)

    unet.set_model_unet_function_wrapper(step)


def adapting_behind_a_closure(unet):
    """An image adapter, in blocks whose method an extension has wrapped. No name in their code leads to the patch."""
    from backend.nn.unet import BasicTransformerBlock

    original = BasicTransformerBlock._forward

    def step(apply_model, arguments):
        with mock.patch.object(BasicTransformerBlock, "_forward", lambda *given: original(*given)):
            return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    unet.set_model_unet_function_wrapper(step)
    unet.set_model_attn2_replace(lambda q, k, v, options: q * 3, "middle", 0)


PATCHES = {
    "place": reading_its_place,
    "closure": adapting_behind_a_closure,
    "wrapper": lambda unet: unet.set_model_unet_function_wrapper(wrapper),
    "failing": lambda unet: unet.set_model_unet_function_wrapper(failing),
    "failing between steps": failing_between_steps,
    "skipping the model": lambda unet: unet.set_model_unet_function_wrapper(lambda _, given: given["input"] / 2),
    "interrupting": lambda unet: unet.set_model_unet_function_wrapper(interrupting),
    "attention": lambda unet: unet.set_model_attn2_output_patch(lambda result, options: result * 3),
    "norm": lambda unet: unet.set_group_norm_wrapper(lambda norm, x, options: norm(x) * 2),
    "counting": counting_calls,
    "Forge's GroupNorm": functools.partial(replacing_forward, ForgeOperations.GroupNorm),
    "Forge's LayerNorm": functools.partial(replacing_forward, ForgeOperations.LayerNorm),
    "torch's GroupNorm": functools.partial(replacing_forward, torch.nn.GroupNorm),
    "torch's LayerNorm": functools.partial(replacing_forward, torch.nn.LayerNorm),
}


class Probe(scripts.Script):
    def title(self):
        return "Probe"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def ui(self, is_img2img):
        return [gradio.Textbox("", visible=False)]

    def before_process(self, p, patch):
        latents.clear()  # Forge only logs a script's error, and the last generation's would be compared
        torch.manual_seed(0)  # img2img's VAE samples without the image's seed

    def process_before_every_sampling(self, p, patch, **_):
        if patch:
            p.sd_model.forge_objects.unet = p.sd_model.forge_objects.unet.clone()
            PATCHES[patch](p.sd_model.forge_objects.unet)

    def post_sample(self, p, sampled, patch):
        latents[:] = [sample.tolist() for sample in sampled.samples]  # after a hires pass, a list of decoded images


def state():
    gc.collect()
    models = [item.diffusion_model for item in gc.get_objects() if type(item).__name__ == "KModel"]
    patched = [name for model in models for name, module in model.named_modules() if "forward" in vars(module)]
    return {"models": len(models), "patched": patched}


def pose_as(version):
    torch.__version__ = TORCH if version == "restore" else version


def add_routes(_, app):
    app.add_api_route("/probe/counts", counts)
    app.add_api_route("/probe/calls", lambda: calls)
    app.add_api_route("/probe/latents", lambda: latents)
    app.add_api_route("/probe/state", state)
    app.add_api_route("/probe/torch/{version}", pose_as)


script_callbacks.on_app_started(add_routes)
