"""ComfyUI's process as the engine sees it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy import cli_args, model_management, model_prefetch
from torch import fx

from ...shape_cache.blocks.host import Process
from ...shape_cache.buckets.machine import package_version
from ...shape_cache.compiler import Tuning
from ..kernels import activations, convolutions, query_layout, rope
from ..quirks import wan_timesteps
from ..worker_setup import take_flags


class ComfyProcess(Process):
    may_write_inputs = False
    check_cancel = staticmethod(model_management.throw_exception_if_processing_interrupted)
    substitute = staticmethod(wan_timesteps.substitute)

    def ingredients(self) -> dict[str, str]:
        version = package_version("comfy-kitchen")
        return {"comfy-kitchen": version} if version else {}

    def tuning(self, device: torch.device) -> Tuning:
        rewrites: list[Callable[[fx.GraphModule], None]] = [activations.keep_with_their_layers]
        rewrites.append(functools.partial(convolutions.add_biases_in_graph, device))
        if device.type == "cuda":
            rewrites.append(query_layout.store_queries_by_token)
        return Tuning(rope.decompositions() if device.type == "cpu" else {}, rewrites)

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return take_flags, (vars(cli_args.args),)

    def paused_recording(self) -> contextlib.AbstractContextManager[Any]:
        """ComfyUI after 0.33 records a model call's allocations, and replays them in the next."""
        pause = getattr(model_prefetch, "pause_malloc_graph", contextlib.nullcontext)
        context: contextlib.AbstractContextManager[Any] = pause()
        return context

    def after_failed_call(self) -> None:
        model_prefetch.cleanup_prefetch_queues()

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or bool(model_management.is_oom(error))

    def must_raise(self, error: Exception) -> bool:
        return isinstance(error, model_management.InterruptProcessingException) or self.is_out_of_memory(error)
