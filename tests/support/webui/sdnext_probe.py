"""Another extension, for the tests: it shows latents and counts of work, and stops a generation on request."""

import gradio
import torch
from counting import counts
from modules import script_callbacks, scripts, shared

latents, hooks = [], []
torch._dynamo.utils.reset_frame_count = lambda: None  # SD.Next would clear the counts after each generation


class Probe(scripts.Script):
    def title(self):
        return "Probe"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def ui(self, is_img2img):
        return [gradio.Textbox("", visible=False)]

    def process_batch(self, p, patch, **_):
        def after(_, __, result):
            latents[:] = result[0].tolist()  # the last step's prediction, which all earlier ones have led to
            shared.state.interrupted |= patch == "interrupting"
            shared.state.skipped |= patch == "skipping"

        while hooks:
            hooks.pop().remove()
        latents.clear()
        torch.manual_seed(0)
        hooks.append(shared.sd_model.unet.register_forward_hook(after))


def state():
    routed = {name: vars(module) for name, module in shared.sd_model.unet.named_modules()}
    patched = [name for name, own in routed.items() if any(type(it).__name__ == "Interceptor" for it in own.values())]
    return {"models": 1, "patched": patched}


def add_routes(_, app):
    app.add_api_route("/probe/counts", counts)
    app.add_api_route("/probe/latents", lambda: latents)
    app.add_api_route("/probe/loaded", lambda: shared.sd_loaded and not shared.state.job)
    app.add_api_route("/probe/state", state)


script_callbacks.on_app_started(add_routes)
