"""What the test nodes share. ComfyUI is imported inside functions, since the engine's tests import this pack too."""

import inspect
import sys

import torch

_TYPES = {"model": "MODEL", "vae": "VAE", "samples": "LATENT", "image": "IMAGE", "control_net": "CONTROL_NET"}
_POOL = 2**22 + 1
_WIDGETS = {int: "INT", float: "FLOAT", str: "STRING", bool: "BOOLEAN"}


class Node:
    """The inputs are the parameters of `run`: links by their names, and optional widgets by their defaults."""

    FUNCTION = "run"
    CATEGORY = "tests"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        parameters = list(inspect.signature(cls.run).parameters.values())[1:]
        links = {item.name: (_TYPES[item.name],) for item in parameters if item.default is item.empty}
        widgets = {item.name: (_WIDGETS[type(item.default)], {}) for item in parameters if item.name not in links}
        return {"required": links, "optional": widgets}


def randomise(model, seed=0):
    """ComfyUI's layers skip initialisation. These scales keep every block's effect near its input's size."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.numel() > _POOL:  # a full-size model would take minutes
            pool = (torch.randn(_POOL, generator=generator) / weight[0].numel() ** 0.5).to(weight.dtype)
            weight.data = pool.repeat(weight.numel() // _POOL + 1)[: weight.numel()].view(weight.shape).clone()
            continue
        noise = torch.randn(weight.shape, generator=generator)
        is_norm = (weight.ndim <= 1 and not name.endswith("bias")) or name.endswith("gamma")
        values = 1 + noise / 10 if is_norm else noise / (10 if weight.ndim == 1 else weight[0].numel() ** 0.5)
        weight.data = values.to(weight.dtype)
    if (positions := getattr(model, "pos_embed", None)) is not None:  # SD3's, a buffer
        positions.copy_(torch.randn(positions.shape, generator=generator) / 10)
    return model


def around_sampling(model, context):
    """A clone of the model that samples inside `context(patcher)`, entered once the weights are loaded."""

    def sample(executor, guider, *args, **kwargs):
        with context(guider.model_patcher):
            return executor(guider, *args, **kwargs)

    model = model.clone()
    model.add_wrapper("sampler_sample", sample)
    return model


def module_of_the_pack(name):
    """One of Shape Cache's modules, which ComfyUI has loaded under the name of the pack's folder."""
    loaded = sys.modules.copy().items()
    return next(module for full, module in loaded if ".shape_cache." in full and full.endswith(f".{name}"))
