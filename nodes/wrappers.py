"""Hooks the engine into a model's sampling. Clones share their modules, so nothing is left on them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ..shape_cache.dispatch import dispatch
from ..shape_cache.interception import Interceptor
from ..shape_cache.run import Run
from ..shape_cache.settings import Settings
from .jobs import Node
from .state import jobs, models

_KEY = "shape_cache"


def compiled_clone(patcher: Any, node_id: str | None, settings: Settings) -> Any:
    if not isinstance(getattr(patcher.model, "diffusion_model", None), nn.Module):
        raise TypeError(f"Shape Cache cannot compile a {type(patcher.model).__name__}: it has no diffusion_model.")
    node = Node(node_id, models.cache_for(patcher, settings.policy), settings)

    def sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with jobs.sampling(node):
            return executor(*args, **kwargs)

    def apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
        # From the executor, not the patcher: a multi-GPU clone has these wrappers and modules of its own.
        with _intercepted(executor.class_obj.diffusion_model, jobs.run_of(node)):
            return executor(*args, **kwargs)

    clone = patcher.clone()
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sample), (WrappersMP.APPLY_MODEL, apply_model)):
        clone.remove_wrappers_with_key(kind, _KEY)  # of two Compile nodes in a chain, the last one counts
        clone.add_wrapper_with_key(kind, _KEY, wrapper)
    return clone


@contextlib.contextmanager
def _intercepted(denoiser: nn.Module, run: Run) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for plan in run.model.plan.regions:
            for path in plan.paths:
                with contextlib.suppress(AttributeError):  # a patch has taken the block out
                    interceptor = Interceptor(denoiser.get_submodule(path), functools.partial(dispatch, run, plan))
                    stack.callback(interceptor.remove)
        yield
