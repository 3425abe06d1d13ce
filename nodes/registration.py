"""Hands ComfyUI the nodes and the routes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from comfy import model_management
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..shape_cache.compiler.programs import triton_kernels
from .compile_node import ShapeCacheCompile, ShapeCacheCompileControlNet, ShapeCacheCompileVAE
from .report_node import ShapeCacheReport
from .server.routes import add_routes
from .server.state import engine, schedule
from .server.validation import name_only_wrong_inputs
from .server.web_files import serve_web_files
from .warm_node import ShapeCacheWarmUp


class ShapeCacheExtension(ComfyExtension):
    async def on_load(self) -> None:
        server = getattr(PromptServer, "instance", None)  # there is none where ComfyUI is used as a library
        if server is not None:
            add_routes(server.routes)
            serve_web_files(server.app)
            name_only_wrong_inputs()
            engine.follow(server.prompt_queue)
            schedule.follow(server.prompt_queue, _idle_work)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            ShapeCacheCompile,
            ShapeCacheCompileVAE,
            ShapeCacheCompileControlNet,
            ShapeCacheReport,
            ShapeCacheWarmUp,
        ]


def _idle_work() -> Callable[[], None] | None:
    _prepare_restores()
    return engine.builder.idle_work()


@functools.cache
def _prepare_restores() -> None:
    """Once the server has started. A CPU's kernels are loaded without Inductor."""
    if model_management.get_torch_device().type != "cpu" and engine.caches.store.models():
        triton_kernels.start_up()
