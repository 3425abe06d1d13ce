"""What a server holds, and what a compile node could leave behind in it."""

import contextlib
import ctypes
import gc
import os
import weakref

import torch

from .base import Node

_watched = weakref.WeakSet()
_holders = weakref.WeakSet()


class Watch(Node):
    def run(self, model, strength=1.0):
        _watched.add(model.model.diffusion_model)
        return (model,)


class WatchVAE(Node):
    RETURN_TYPES = ("VAE",)

    def run(self, vae):
        _watched.add(vae.first_stage_model)
        _holders.add(vae)
        return (vae,)


class WatchControlNet(Node):
    RETURN_TYPES = ("CONTROL_NET",)

    def run(self, control_net):
        _watched.add(control_net.control_model)
        _holders.add(control_net)
        return (control_net,)


def take_kernels(environment):
    """Inductor reads it only when it is imported. Its settings are each thread's own, so the defaults are changed."""
    from torch._inductor import config

    os.environ.update(environment)
    config._config["cpp.vec_isa_ok"].default = True
    config._config["cpp.simdlen"].default = None if environment["TORCHINDUCTOR_VEC_ISA_OK"] == "1" else 1


def torch_settings():
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    return {
        f"{config.__name__}.{name}": value
        for config in (dynamo, autograd, inductor, shapes)
        for name, value in config.get_config_copy().items()
        if isinstance(value, (bool, int, float, str))
    }


def _outline(denoiser):
    """Where a compile node could leave something behind."""
    return list(denoiser.state_dict()), [
        (name, type(part).__qualname__, "forward" in vars(part), len(part._forward_hooks))
        for name, part in denoiser.named_modules()
    ]


def leftovers():
    holders = [
        [id(type(holder)), sorted(vars(holder)), id(getattr(holder, "control_model", None))] for holder in _holders
    ]
    return {"models": [_outline(model) for model in _watched], "holders": holders, "torch": torch_settings()}


def gpu():
    return {"peak bytes": torch.cuda.max_memory_allocated()}


def memory():
    import einops.einops
    import psutil
    from torch._subclasses import FakeTensor

    einops.einops._reconstruct_from_shape.cache_clear()  # 1,024 recipes, which ComfyUI fills with or without the node
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory that is free would count as resident
        ctypes.CDLL(None).mallctl(b"arena.4096.purge", None, None, None, 0)  # all of jemalloc's arenas
    objects = gc.get_objects()
    tensors = [item for item in objects if issubclass(type(item), torch.Tensor) and type(item) is not FakeTensor]
    return {
        "objects": len(objects),
        "weights": sum(type(tensor) is torch.nn.Parameter and tensor.is_cpu for tensor in tensors),
        "tensor bytes": sum(tensor.nbytes for tensor in tensors if type(tensor) is torch.Tensor and tensor.is_cpu),
        "watched": len(_watched),
        "resident bytes": psutil.Process().memory_info().rss,
    }
