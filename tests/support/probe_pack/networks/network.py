"""A small version of one of ComfyUI's networks, and how its workflows call it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..base import randomise
from ..families import POOLED_WIDTH, TEXT_WIDTH


class Job(NamedTuple):
    """Sizes are the latent's. A network with fewer axes takes those that it has."""

    batch: int = 1
    height: int = 12
    width: int = 16
    frames: int = 3
    tokens: int = 11
    guidance: float = 1.0


class Inputs(NamedTuple):
    latent: object
    text: torch.Tensor  # of batch 1
    values: dict  # what conditioning nodes attach to the prompt
    noise_mask: object = None


class Network(NamedTuple):
    model_class: str  # in comfy.supported_models
    config: dict
    workflows: dict[str, Callable[[Job], Inputs]]  # by the name that users know
    sample: Callable | None = None  # from a patcher and a job's inputs to a tensor, if no sampler runs the network
    shrink: Callable | None = None  # replaces the network's parts whose widths no configuration sets
    build: Callable | None = None  # from ComfyUI's configuration to its model, if `get_model({})` will not do


def image(job, channels):
    return torch.randn(job.batch, channels, job.height, job.width)


def video(job, channels):
    return torch.randn(job.batch, channels, job.frames, job.height, job.width)


def text(job, width=TEXT_WIDTH):
    return torch.randn(1, job.tokens, width)


def pooled(width=POOLED_WIDTH):
    return {"pooled_output": torch.randn(1, width)}


def load(network, dtype=torch.float32):
    """Its patcher."""
    from comfy import model_management, model_patcher, supported_models

    config = getattr(supported_models, network.model_class)(network.config)
    config.unet_config |= network.config  # some classes put the real widths over it
    config.set_inference_dtype(dtype, None)
    with torch.inference_mode():
        model = network.build(config) if network.build else config.get_model({})
        if network.shrink:
            network.shrink(model.diffusion_model)
        # `randomise` takes a `pos_embed` for a tensor, and in some networks it is a module.
        is_table = torch.is_tensor(getattr(model.diffusion_model, "pos_embed", None))
        randomise(model.diffusion_model if is_table else torch.nn.ModuleList([model.diffusion_model]))
    devices = model_management.get_torch_device(), model_management.unet_offload_device()
    return model_patcher.CoreModelPatcher(model.eval(), *devices)


def sample(network, patcher, workflow, job, steps=2):
    """The result as one flat tensor. It is the same for the same job."""
    import comfy.sample

    if hasattr(patcher.model.diffusion_model, "clear_kv_cache"):  # HiDream-O1 keeps its last prompts' keys and values
        patcher.model.diffusion_model.clear_kv_cache()
    with torch.inference_mode(), torch.random.fork_rng():
        torch.manual_seed(0)
        latent, prompt, values, noise_mask = inputs = network.workflows[workflow](job)
        if network.sample:
            return network.sample(patcher, inputs).flatten()
        sides = [[prompt, values]], [[torch.randn_like(prompt), values]]
        result = comfy.sample.sample(
            *(patcher, comfy.sample.prepare_noise(latent, 0), steps, job.guidance, "euler", "simple", *sides, latent),
            noise_mask=noise_mask,
            disable_pbar=True,
            seed=0,
        )
    return torch.cat([part.flatten() for part in (result.unbind() if result.is_nested else [result])])
