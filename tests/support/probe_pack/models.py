"""Loaders of small random-weight models, made from ComfyUI's own classes, and random inputs for them."""

import torch
from torch import nn

from .base import Node, randomise
from .families import EXTRAS, FAMILIES, POOLED_WIDTH, TEXT_WIDTH


def config_of(family, dtype):
    import comfy.model_management
    import comfy.supported_models

    model_class, config, _ = (FAMILIES | EXTRAS)[family]
    config = getattr(comfy.supported_models, model_class)(config)
    config.set_inference_dtype(dtype, None)
    return config


def patcher_of(model):
    from comfy import model_management, model_patcher

    devices = model_management.get_torch_device(), model_management.unet_offload_device()
    return model_patcher.CoreModelPatcher(model, *devices)


class SmallModel(Node):
    """Like many packs' loaders it leaves no `cached_patcher_init`, so ComfyUI cannot load the model again."""

    def run(self, family="", dtype="float32", seed=0):
        import comfy.ops

        class Unlisted(Mixer):
            """No worker can import it."""

        config = config_of("Flux" if family in ("unknown", "unlisted") else family, getattr(torch, dtype))
        model = config.get_model({})
        if family in ("unknown", "unlisted"):
            model.diffusion_model = Unheard(Mixer if family == "unknown" else Unlisted, comfy.ops.disable_weight_init)
        randomise(model.diffusion_model, seed)
        return (patcher_of(model.eval()),)


class Mixer(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.norm, self.words = operations.LayerNorm(32), operations.Linear(TEXT_WIDTH, 32)
        self.gate, self.back = operations.Linear(32, 64), operations.Linear(32, 32)

    def forward(self, pixels, words):
        value, gate = self.gate(self.norm(pixels) + self.words(words).mean(1, keepdim=True)).chunk(2, -1)
        return pixels + self.back(value * gate.sigmoid())


class Unheard(nn.Module):
    """An architecture with none of the known ones' classes, containers or argument names."""

    dtype = torch.float32

    def __init__(self, block, operations):
        super().__init__()
        self.enter, self.leave = operations.Linear(16, 32), operations.Linear(32, 16)
        self.tower = nn.ModuleDict({name: block(operations) for name in ("ground", "first", "attic")})

    def forward(self, x, timestep, context, **_):
        pixels = self.enter(x.flatten(2).mT)
        for floor in self.tower.values():
            pixels = floor(pixels, context)
        return self.leave(pixels).mT.reshape(x.shape)


class SmallControlNet(Node):
    RETURN_TYPES = ("CONTROL_NET",)

    def run(self, family="", seed=0):
        from comfy import controlnet, model_management, ops
        from comfy.cldm import cldm
        from comfy.ldm.flux.controlnet import ControlNetFlux

        config = {**config_of(family, torch.float32).unet_config, "operations": ops.disable_weight_init}
        if family == "Flux":
            model, conds = ControlNetFlux(**config | {"depth_single_blocks": 0}), ["y", "guidance"]
        else:
            model, conds = cldm.ControlNet(hint_channels=3, **config), ["y"]
        device = model_management.get_torch_device()
        return (controlnet.ControlNet(randomise(model, seed).eval(), load_device=device, extra_conds=conds),)


class Adapter(Node):
    RETURN_TYPES = ("CONTROL_NET",)

    def run(self):
        from comfy import controlnet
        from comfy.t2i_adapter import adapter

        model = randomise(adapter.Adapter(channels=[64], nums_rb=1, cin=192, ksize=1, sk=True, xl=False))
        return (controlnet.T2IAdapter(model, 3, 8, "nearest-exact"),)


class SmallVAE(Node):
    """`width` 128 for "image" and 96 for "video" give the real Stable Diffusion and Wan 2.1 sizes."""

    RETURN_TYPES = ("VAE",)

    def run(self, kind="", width=32, channels=4):
        from comfy import sd
        from comfy.ldm.models.autoencoder import AutoencoderKL
        from comfy.ldm.wan.vae import WanVAE

        if kind == "empty":
            return (sd.VAE({}),)
        if kind == "video":
            model = WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True])
            return (sd.VAE(randomise(model).state_dict()),)
        halves = {
            "double_z": True,
            "z_channels": channels,
            "resolution": 256,
            "in_channels": 3,
            "out_ch": 3,
            "ch": width,
        }
        halves |= {"ch_mult": [1, 2, 4, 4] if width > 64 else [1, 1, 2, 2], "num_res_blocks": 2, "attn_resolutions": []}
        parameters = {"ddconfig": halves, "embed_dim": channels}
        return (sd.VAE(randomise(AutoencoderKL(**parameters)).state_dict(), config={"params": parameters}),)


class RandomPrompt(Node):
    RETURN_TYPES = ("CONDITIONING",)

    def run(self, tokens=0, width=0, seed=0, masked=False):
        generator = torch.Generator().manual_seed(seed)
        text = torch.randn(1, tokens, width, generator=generator)
        options = {"pooled_output": torch.randn(1, POOLED_WIDTH, generator=generator)}
        if masked:
            options["attention_mask"] = (torch.arange(tokens) < tokens - 2).long()[None]
        return ([[text, options]],)


class RandomLatent(Node):
    """`frames` 0 leaves that dimension out. Without `channels` it is empty, and the sampler fits it to its model."""

    RETURN_TYPES = ("LATENT",)

    def run(self, batch=1, channels=0, frames=0, height=0, width=0, seed=0):
        shape = (batch, channels or 1, *filter(None, [frames]), height, width)
        return ({"samples": torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * bool(channels)},)


class RandomImage(Node):
    RETURN_TYPES = ("IMAGE",)

    def run(self, batch=1, height=0, width=0, seed=0):
        return (torch.rand(batch, height, width, 3, generator=torch.Generator().manual_seed(seed)),)


class ImageAsLatent(Node):
    """So that SaveLatent keeps all its bits."""

    RETURN_TYPES = ("LATENT",)

    def run(self, image):
        return ({"samples": image},)
