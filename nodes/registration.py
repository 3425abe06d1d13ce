"""Hands ComfyUI the nodes and the routes."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .compile_node import ShapeCacheCompile, ShapeCacheCompileControlNet, ShapeCacheCompileVAE
from .report_node import ShapeCacheReport
from .routes import add_routes
from .state import builder, jobs, schedule
from .warm_node import ShapeCacheWarmUp
from .web_files import serve_web_files


class ShapeCacheExtension(ComfyExtension):
    async def on_load(self) -> None:
        server = getattr(PromptServer, "instance", None)  # there is none where ComfyUI is used as a library
        if server is not None:
            add_routes(server.routes)
            serve_web_files(server.app)
            jobs.follow(server.prompt_queue)
            schedule.follow(server.prompt_queue, builder.use_idle_time)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            ShapeCacheCompile,
            ShapeCacheCompileVAE,
            ShapeCacheCompileControlNet,
            ShapeCacheReport,
            ShapeCacheWarmUp,
        ]
