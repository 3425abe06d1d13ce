"""An extension for Forge Neo and SD.Next that times each call of the network, and an eager one just before it."""

import copy
import time

from modules import script_callbacks, shared

ours, eager, hooks = [], [], []


def unrouted(module):
    """On the same weights."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    twin._modules = {name: None if child is None else unrouted(child) for name, child in module._modules.items()}
    return twin


def start():
    forge, twins = getattr(shared.sd_model, "forge_objects", None), []
    network = forge.unet.model.diffusion_model if forge else shared.sd_model.unet

    def before(_, args, kwargs):
        name = "context" if forge else "encoder_hidden_states"
        kwargs = kwargs | {name: kwargs[name][:, :4, :64].contiguous()}  # so that a step has next to no arithmetic
        twins[:] = twins or [unrouted(network)]  # by now it has its LoRA
        began = time.thread_time()
        twins[0].forward(*args, **kwargs)
        eager.append(time.thread_time() - began)
        ours.append(time.thread_time())
        return args, kwargs

    def after(*_):
        ours[-1] = time.thread_time() - ours[-1]

    ours.clear(), eager.clear()
    hooks.extend([network.register_forward_pre_hook(before, with_kwargs=True), network.register_forward_hook(after)])


def stop():
    while hooks:
        hooks.pop().remove()
    return ours, eager


def add_routes(_, app):
    app.add_api_route("/timing/start", start)
    app.add_api_route("/timing/stop", stop)


script_callbacks.on_app_started(add_routes)
