"""Hooks the engine into a model's sampling."""

from __future__ import annotations

from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ..shape_cache.compiler.modules import mapped_copy
from ..shape_cache.fitting import compiled_if_need_be
from ..shape_cache.lanes import Watched, keeping_watches
from ..shape_cache.settings import Settings
from . import workloads
from .interception import intercepted
from .jobs import Node
from .origin import Origin
from .state import jobs, models

_KEY = "shape_cache"
_WATCHED = "shape_cache_watched"  # on the patcher that samples, which holds all of its patches. No clone gets it
_TORCH_COMPILE_KEY = "torch.compile"  # of the wrapper that TorchCompileModel and KJNodes' compile nodes add
_APPLY_MODEL = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")


def compiled_clone(patcher: Any, origin: Origin, settings: Settings) -> Any:
    if not isinstance(getattr(patcher.model, "diffusion_model", None), nn.Module):
        raise TypeError(f"Shape Cache cannot compile a {type(patcher.model).__name__}: it has no diffusion_model.")
    cache = models.cache_for(patcher, lambda: _unpatched_denoiser(patcher), settings.policy, origin.part)
    node = Node.following(patcher.get_attachment(_KEY), origin, patcher, cache, settings)

    def sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with jobs.working(node) as run:
            if _drop_torch_compile(executor.class_obj.model_options):
                run.note("Another compile node is in the chain. It was skipped, and can be removed.")
            with keeping_watches(run, vars(executor.class_obj.model_patcher).setdefault(_WATCHED, Watched())):
                return executor(*args, **kwargs)

    def apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
        # From the executor, not the patcher: a multi-GPU clone has these wrappers and modules of its own.
        model, run = executor.class_obj, jobs.run_of(node)
        loaded = getattr(model, "current_patcher", None)
        inputs = {**dict(zip(_APPLY_MODEL, args, strict=False)), **kwargs}
        x, options = inputs["x"], inputs.pop("transformer_options", None)
        workload = workloads.of_denoiser(
            getattr(model, "latent_format", None), x, inputs.get("c_crossattn"), options, inputs.get("latent_shapes")
        )
        with (
            intercepted(model.diffusion_model, run, loaded),
            run.meter.model_call(x.device, workload, workloads.setup(loaded, inputs.values(), options)) as step,
        ):
            return compiled_if_need_be(run, step, executor, args, kwargs, _own_lists)

    clone = patcher.clone()
    clone.set_attachments(_KEY, node)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sample), (WrappersMP.APPLY_MODEL, apply_model)):
        clone.remove_wrappers_with_key(kind, _KEY)
        clone.add_wrapper_with_key(kind, _KEY, wrapper)
    return clone


def _own_lists(value: Any) -> Any:
    """A UNet takes the ControlNet's results out of their lists. ComfyUI writes to no tensor that a model call gets."""
    if type(value) is not dict:
        return value
    return {name: item.copy() if type(item) is list else item for name, item in value.items()}


def _drop_torch_compile(model_options: dict[str, Any]) -> bool:
    """From this pass's own copy of the options. That wrapper would build while frozen, and can miss patches."""
    wrappers = model_options.get("transformer_options", {}).get("wrappers", {})
    kept = dict(wrappers.get(WrappersMP.APPLY_MODEL, {}))
    if not kept.pop(_TORCH_COMPILE_KEY, None):
        return False
    wrappers[WrappersMP.APPLY_MODEL] = kept
    return True


def _unpatched_denoiser(patcher: Any) -> nn.Module:
    """The modules that an earlier job's patches have swapped stay so until the next load, and must not be hashed."""

    def original(path: str, module: nn.Module) -> nn.Module:
        backup = patcher.object_patches_backup.get(path)
        module = backup if isinstance(backup, nn.Module) else module
        return mapped_copy(module, lambda name, child: original(f"{path}.{name}", child), lambda same: same)

    return original("diffusion_model", patcher.model.diffusion_model)
