"""Another extension, for the tests: it patches the UNet on request, and shows latents and counts of builds."""

import gc

import gradio
import torch
from counting import counts
from modules import script_callbacks, scripts, shared

latents, TORCH = [], torch.__version__


def wrapper(apply_model, arguments):
    return apply_model(arguments["input"], arguments["timestep"], **arguments["c"]) * 0.9


def failing(apply_model, arguments):
    apply_model(arguments["input"], arguments["timestep"], **arguments["c"])
    raise RuntimeError("the probe fails this generation")


def interrupting(apply_model, arguments):
    shared.state.interrupt()
    return wrapper(apply_model, arguments)


PATCHES = {
    "wrapper": lambda unet: unet.set_model_unet_function_wrapper(wrapper),
    "failing": lambda unet: unet.set_model_unet_function_wrapper(failing),
    "interrupting": lambda unet: unet.set_model_unet_function_wrapper(interrupting),
    "attention": lambda unet: unet.set_model_attn2_output_patch(lambda result, options: result * 3),
    "norm": lambda unet: unet.set_group_norm_wrapper(lambda norm, x, options: norm(x) * 2),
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
    unets = [item for item in gc.get_objects() if type(item).__name__ == "IntegratedUNet2DConditionModel"]
    patched = [name for unet in unets for name, module in unet.named_modules() if "forward" in vars(module)]
    return {"unets": len(unets), "patched": patched}


def pose_as(version):
    torch.__version__ = TORCH if version == "restore" else version


def add_routes(_, app):
    app.add_api_route("/probe/counts", counts)
    app.add_api_route("/probe/latents", lambda: latents)
    app.add_api_route("/probe/state", state)
    app.add_api_route("/probe/torch/{version}", pose_as)


script_callbacks.on_app_started(add_routes)
