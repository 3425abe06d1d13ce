"""ComfyUI's blocks and the pack's host for them, in a process with no server. Call `load` first."""

import importlib
import sys
from types import ModuleType

import torch
from torch import nn

from . import ROOT

_PACK = "shape_cache_pack"


def make_importable(comfyui):
    """ComfyUI as under `--cpu --use-pytorch-cross-attention`, and the pack."""
    sys.path.insert(0, str(comfyui))
    from comfy.cli_args import args

    args.cpu = args.use_pytorch_cross_attention = True
    for name, folder in ((_PACK, ROOT), (f"{_PACK}.nodes", ROOT / "nodes")):  # without registering the nodes
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]


def load(comfyui):
    """And has the pack build as for a GPU."""
    from . import absent_gpu

    make_importable(comfyui)
    process = pack("nodes.host.process").ComfyProcess
    tuning = process.tuning
    process.tuning = lambda self, device: tuning(self, absent_gpu.GPU)
    inductor = pack("shape_cache.compiler.codegen.inductor")
    inductor.build = absent_gpu.on_gpu(inductor.build)


def pack(module):
    return importlib.import_module(f"{_PACK}.{module}")


class Repeated(nn.Module):
    """A model in which the block is found as a region. It calls one of them."""

    def __init__(self, make_block):
        super().__init__()
        self.blocks = nn.ModuleList([make_block(), make_block()])
        self.eval().requires_grad_(False)

    def forward(self, **arguments):
        return self.blocks[0](**arguments)


def compiled(model, store, **settings):
    """The handle of a model that now runs as under the Compile node."""
    part = pack("shape_cache.runtime.routing").Part(model, pack("nodes.host").COMFYUI)
    settings = pack("shape_cache.settings").Settings.named({"background": False, **settings})
    return pack("shape_cache.hosts.handle").Handle([part], pack("shape_cache.store").open_store(store), settings)


def layers(dtype=torch.float32):
    """The arguments that give a block resident weights."""
    from comfy import ops

    return {"operations": ops.disable_weight_init, "dtype": dtype, "device": "cpu"}
