"""KJNodes' own nodes, and the census's networks, as nodes of a workflow."""

import functools
import importlib.util
import json
import os
import sys
from pathlib import Path

import torch

from .base import Node
from .networks import NETWORKS, network


@functools.cache
def _kjnodes(file):
    """Only this file of the pack, since the others need packages that ComfyUI does not."""
    path = Path(os.getcwd(), "custom_nodes", "ComfyUI-KJNodes", "nodes", f"{file}.py")
    spec = importlib.util.spec_from_file_location(f"{path.parents[1]}.nodes.{file}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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


class SwappedBlocks(Node):
    """As block swap does it: each of Wan's blocks is moved to the device for its call, and back."""

    def run(self, model):
        def swapped(block, forward, *args, **kwargs):
            block.to(model.load_device)
            result = forward(block, *args, **kwargs)
            block.to(model.offload_device)
            return result

        model = model.clone()
        for index, block in enumerate(model.model.diffusion_model.blocks):
            forward = functools.partial(swapped, block, type(block).forward)
            model.add_object_patch(f"diffusion_model.blocks.{index}.forward", forward)
        return (model,)


class LoadNetwork(Node):
    def run(self, name=""):
        return (network.load(NETWORKS[name]),)


class SampleNetwork(Node):
    RETURN_TYPES = ("LATENT",)

    def run(self, model, name="", workflow="", job="[]", nonce=0):
        return ({"samples": network.sample(NETWORKS[name], model, workflow, network.Job(*json.loads(job)))},)
