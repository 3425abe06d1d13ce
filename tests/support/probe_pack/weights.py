"""The ways in which ComfyUI keeps and patches weights on a GPU, brought about on a CPU."""

import contextlib
import ctypes
import itertools
import re
import sys
from unittest import mock

import torch

from .base import Node, around_sampling, randomise
from .models import config_of


def _untraceable(number):
    return ctypes.cast(ctypes.pointer(ctypes.c_double(number)), ctypes.POINTER(ctypes.c_double))[0]


def _block_weights(model):
    return [key for key in model.model.state_dict() if re.search(r"\.\d+\..*\.weight$", key)]


class UntraceableWeights(Node):
    """Scales every third layer's weight in each forward, through a ctypes call as dynamic VRAM makes them."""

    def run(self, model, strength=1.0):
        model = model.clone()
        for key in _block_weights(model)[::3]:
            model.add_weight_wrapper(key, lambda weight: weight * _untraceable(strength))
        return (model,)


class NormDifference(Node):
    """The part of a LoRA that adds a difference to the norms' weights and biases."""

    def run(self, model, strength=1.0):
        generator, model = torch.Generator().manual_seed(0), model.clone()
        norms = [
            (f"{path}.{name}", weight)
            for path, layer in model.model.named_modules()
            if isinstance(layer, (torch.nn.RMSNorm, torch.nn.GroupNorm))
            for name, weight in layer.named_parameters()
        ]
        model.add_patches({key: (torch.randn(old.shape, generator=generator),) for key, old in norms}, strength)
        return (model,)


class Offloaded(Node):
    """Has ComfyUI unload this share of the weights before sampling, as it does when VRAM is short."""

    def run(self, model, share=1.0):
        @contextlib.contextmanager
        def unloaded(patcher):
            patcher.partially_unload(patcher.offload_device, share * patcher.model_size())
            functions = [getattr(layer, "weight_function", []) for layer in patcher.model.modules()]
            assert any(type(function).__name__ == "LowVramPatch" for listed in functions for function in listed)
            yield

        return (around_sampling(model, unloaded),)


class Pager:
    """Stands for comfy-aimdo, the native library under dynamic VRAM, with ordinary memory.

    Two layers in three have room. A layer's memory is spoilt when it is unpinned and then evicted, so that
    a weight which is used past its cast gives NaN.
    """

    def __init__(self, evict):
        self.evict, self.pinned, self.faults, self.versions = evict, set(), 0, {}

    def vbar_fault(self, handle):
        self.faults += int(_untraceable(1))
        if handle[0] % 3 == 0:
            return None
        self.pinned.add(handle[0])
        return self.versions.setdefault(handle[0], self.faults)

    def vbar_signature_compare(self, new, old):
        return new is not None and new == old

    def vbar_unpin(self, handle):
        self.pinned.remove(handle[0])
        if self.evict and self.faults % 2:
            handle[1].fill_(255)
            del self.versions[handle[0]]


class DynamicVRAM(Node):
    """Sets the layers up as `ModelPatcherDynamic.load` does, and sends their casts through ComfyUI's paging code.

    LoRAs move from the weights to `weight_lowvram_function`, so only a paged weight has them.
    """

    def run(self, model, prefetch=False, evict=True):
        return (around_sampling(model, lambda patcher: self._paged(patcher, Pager(evict), prefetch)),)

    @contextlib.contextmanager
    def _paged(self, patcher, pager, prefetch):
        import comfy_aimdo.model_vbar
        import comfy_aimdo.torch
        from comfy import model_management, ops, pinned_memory

        cast, card = ops.cast_bias_weight, torch.device("cpu", 0)  # unequal to any weight's device

        def cast_to_card(layer, input=None, **options):
            return cast(layer, input, **{**options, "device": card} if hasattr(layer, "_v") else options)

        with contextlib.ExitStack() as stack:
            replacements = [
                *((comfy_aimdo.model_vbar, name, getattr(pager, name)) for name in dir(pager) if "vbar" in name),
                (comfy_aimdo.torch, "aimdo_to_tensor", lambda handle, device: handle[1]),
                (pinned_memory, "get_pin", lambda *args, **kwargs: None),
                (pinned_memory, "pin_memory", lambda *args, **kwargs: None),
                (model_management, "is_device_cpu", lambda device: device != card),
                (ops, "cast_bias_weight", cast_to_card),
            ]
            for replacement in replacements:
                stack.enter_context(mock.patch.object(*replacement))
            for number, (path, layer) in enumerate(patcher.model.named_modules()):
                if hasattr(layer, "comfy_cast_weights") and layer.weight is not None:
                    self._page(stack, patcher, path, layer, number)
            for block in patcher.model.diffusion_model.blocks if prefetch else ():
                self._prefetch(stack, block, card)
            yield
        assert pager.faults
        assert not pager.pinned

    def _prefetch(self, stack, block, card):
        """Pages a whole block in before it is called, as the loops of LTX-AV and MiniMax do."""
        from comfy import model_prefetch, ops

        layers = [layer for layer in block.modules() if hasattr(layer, "_v")]

        def fetch(*_):
            ops.cast_modules_with_vbar(layers, None, card, None, False)

        stack.enter_context(block.register_forward_pre_hook(fetch))
        stack.enter_context(
            block.register_forward_hook(lambda *_: model_prefetch.cleanup_prefetched_modules(block, layers))
        )

    def _page(self, stack, patcher, path, layer, number):
        from comfy import memory_management, model_patcher

        size = memory_management.vram_aligned_size([layer.weight, layer.bias])
        state = {"_v": (number, torch.empty(size, dtype=torch.uint8)), "_v_signature": None}
        for name in ("weight", "bias"):
            if (key := f"{path}.{name}") in patcher.backup:
                stack.enter_context(mock.patch.dict(layer._parameters, {name: patcher.backup[key].weight}))
                state[f"{name}_lowvram_function"] = model_patcher.LowVramPatch(key, patcher.patches)
        stack.enter_context(mock.patch.dict(vars(layer), state, comfy_cast_weights=True, seed_key=path))


class PackedModel(Node):
    """A family with ComfyUI-GGUF's own layers, tensors and patcher, and the blocks' weights in `types` by turns."""

    def run(self, family="", types="", dtype="float32"):
        import gguf
        from comfy import model_management

        from .packed import random_packed

        pack = next(module for module in list(sys.modules.values()) if "GGUFModelPatcher" in vars(module))
        tensor = sys.modules[pack.GGMLOps.__module__].GGMLTensor
        config, names = config_of(family, getattr(torch, dtype)), itertools.cycle(types.split())
        config.custom_operations = pack.GGMLOps()
        model = config.get_model({})
        randomise(model.diffusion_model)
        generator = torch.Generator().manual_seed(0)
        for seed, (path, layer) in enumerate(model.diffusion_model.named_modules()):
            if isinstance(layer, torch.nn.Linear):
                shape, name = (layer.out_features, layer.in_features), next(names) if "blocks." in path else "F32"
                if name == "F32":
                    weight = torch.randn(shape, generator=generator) / shape[1] ** 0.5
                else:
                    weight = torch.from_numpy(random_packed(name, *shape, seed))
                bias = torch.randn(shape[0], generator=generator) / 10
                for key, data, kind, sizes in (("weight", weight, name, shape), ("bias", bias, "F32", shape[:1])):
                    packed = tensor(data, tensor_type=gguf.GGMLQuantizationType[kind], tensor_shape=torch.Size(sizes))
                    setattr(layer, key, torch.nn.Parameter(packed, requires_grad=False))
        devices = model_management.get_torch_device(), model_management.unet_offload_device()
        return (pack.GGUFModelPatcher(model.eval(), *devices),)
