"""Hooks the engine into a model's sampling."""

from __future__ import annotations

import functools
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ...shape_cache.compiler.modules import mapped_copy
from ...shape_cache.reporting.meter import CallKind
from ...shape_cache.runtime.lanes import Watched
from ...shape_cache.runtime.quick_way import keeping_watches
from ...shape_cache.settings import Settings
from ..quirks import workloads
from ..server.state import engine
from .origin import Origin
from .routing import intercepted

_KEY = "shape_cache"
_WATCHED = "shape_cache_watched"  # on the patcher that samples, which holds all of its patches. No clone gets it
_TORCH_COMPILE_KEY = "torch.compile"  # of the wrapper that TorchCompileModel and KJNodes' compile nodes add
_APPLY_MODEL = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")


def compiled_clone(patcher: Any, origin: Origin, settings: Settings) -> Any:
    if not isinstance(getattr(patcher.model, "diffusion_model", None), nn.Module):
        raise TypeError(f"Shape Cache cannot compile a {type(patcher.model).__name__}: it has no diffusion_model.")
    target = origin.target(patcher, lambda: _unpatched_denoiser(patcher), settings, patcher.get_attachment(_KEY))

    def sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with engine.joining() as job:
            run = engine.run_of(job, target)
            if _drop_torch_compile(executor.class_obj.model_options):
                run.record.note("Another compile node is in the chain. It was skipped, and can be removed.")
            with keeping_watches(run, vars(executor.class_obj.model_patcher).setdefault(_WATCHED, Watched())):
                return executor(*args, **kwargs)

    def apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
        # From the executor, not the patcher: a multi-GPU clone has these wrappers and modules of its own.
        model = executor.class_obj
        loaded = getattr(model, "current_patcher", None)
        inputs = {**dict(zip(_APPLY_MODEL, args, strict=False)), **kwargs}
        x, options = inputs["x"], inputs.pop("transformer_options", None)
        workload = workloads.of_denoiser(
            getattr(model, "latent_format", None), x, inputs.get("c_crossattn"), options, inputs.get("latent_shapes")
        )
        kind = CallKind(x.device, workload, workloads.setup(loaded, inputs.values(), options))
        routed = functools.partial(intercepted, model.diffusion_model, patcher=loaded)
        return engine.model_call(target, executor, args, kwargs, kind, routed)

    clone = patcher.clone()
    clone.set_attachments(_KEY, target)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sample), (WrappersMP.APPLY_MODEL, apply_model)):
        clone.remove_wrappers_with_key(kind, _KEY)
        clone.add_wrapper_with_key(kind, _KEY, wrapper)
    return clone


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
