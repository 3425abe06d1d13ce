"""Other packs' own nodes, and the census's networks, as nodes of a workflow."""

import contextlib
import functools
import importlib.util
import json
import os
import sys
import types
from pathlib import Path

import torch

from .base import Node, around_sampling
from .networks import NETWORKS, network


@functools.cache
def _imported(pack, *names):
    """The pack, or only one of its modules, under the name that ComfyUI would give it."""
    folder = Path(os.getcwd(), "custom_nodes", pack)
    path = folder.joinpath(*names or ["__init__"]).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(".".join([str(folder), *names]), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _kjnodes(file):
    """Only this file of the pack, since the others need packages that ComfyUI does not."""
    return _imported("ComfyUI-KJNodes", "nodes", file)


class KJNode(Node):
    def run(self, model, name="", inputs="{}"):
        node, inputs = (
            getattr(_kjnodes("ltxv_nodes" if "LTX" in name else "model_optimization_nodes"), name),
            json.loads(inputs),
        )
        if name == "WanVideoNAG":
            inputs["conditioning"] = [[torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0)), {}]]
        if name == "WanVideoEnhanceAVideoKJ":
            inputs["latent"] = {"samples": torch.zeros(1, 16, inputs.pop("frames"), 1, 1)}
        return (getattr(node(), node.FUNCTION)(model=model, **inputs)[0],)


def _with(module, **replaced):
    return types.SimpleNamespace(**vars(module) | replaced)


class SwapNode(Node):
    """A node of a block swap pack. One that asks for a GPU is told that the CPU is one."""

    def run(self, model, pack="", name="", inputs="{}"):
        node = _imported(pack).NODE_CLASS_MAPPINGS[name]
        if hasattr(module := sys.modules[node.__module__], "mm"):
            module.mm = _with(module.mm, is_device_cuda=lambda _: True)
            module.torch = _with(torch, cuda=_with(torch.cuda, synchronize=lambda: None))
        return getattr(node(), node.FUNCTION)(model=model, **json.loads(inputs))


class SwappedBlocks(Node):
    """As an object patch. A block's weights are NaN but for its call, so none may be read earlier or kept."""

    def run(self, model):
        def swapped(block, forward, *args, **kwargs):
            for weight in block.parameters():
                weight.data = stored[weight].clone()
            try:
                return forward(block, *args, **kwargs)
            finally:
                for weight in block.parameters():
                    weight.data.fill_(torch.nan)

        @contextlib.contextmanager
        def swapped_out(_):
            for weight in blocks.parameters():
                stored[weight], weight.data = weight.data, torch.full_like(weight, torch.nan)
            yield
            for weight in blocks.parameters():
                weight.data = stored.pop(weight)

        model, blocks, stored = around_sampling(model, swapped_out), model.model.diffusion_model.blocks, {}
        for index, block in enumerate(blocks):
            forward = functools.partial(swapped, block, type(block).forward)
            model.add_object_patch(f"diffusion_model.blocks.{index}.forward", forward)
        return (model,)


class RewrittenBlocks(Node):
    """Wan's blocks get another `forward`, which calls their parts."""

    def run(self, model, strength=1.0):
        def forward(block, x, e, freqs, context, context_img_len=None, transformer_options=None):
            x = x + block.self_attn(block.norm1(x), freqs, transformer_options=transformer_options) * strength
            return x + block.ffn(block.norm2(x))

        model = model.clone()
        for index, block in enumerate(model.model.diffusion_model.blocks):
            model.add_object_patch(f"diffusion_model.blocks.{index}.forward", types.MethodType(forward, block))
        return (model,)


class LoadNetwork(Node):
    def run(self, name=""):
        return (network.load(NETWORKS[name]),)


class SampleNetwork(Node):
    RETURN_TYPES = ("LATENT",)

    def run(self, model, name="", workflow="", job="[]", nonce=0):
        return ({"samples": network.sample(NETWORKS[name], model, workflow, network.Job(*json.loads(job)))},)
