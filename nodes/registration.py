"""Hands ComfyUI the nodes and the routes."""

from __future__ import annotations

import re
from pathlib import Path

from aiohttp import web
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .compile_node import ShapeCacheCompile, ShapeCacheCompileControlNet, ShapeCacheCompileVAE
from .report_node import ShapeCacheReport
from .routes import add_routes
from .state import jobs


class ShapeCacheExtension(ComfyExtension):
    async def on_load(self) -> None:
        server = getattr(PromptServer, "instance", None)  # there is none where ComfyUI is used as a library
        if server is not None:
            add_routes(server.routes)
            _serve_help(server.routes)
            jobs.follow(server.prompt_queue)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ShapeCacheCompile, ShapeCacheCompileVAE, ShapeCacheCompileControlNet, ShapeCacheReport]


def _serve_help(routes: web.RouteTableDef) -> None:
    """The front end asks for help under the folder's name up to its first dot or @, as in `shape-cache-0.1.0`."""
    pack = Path(__file__).parents[1]
    name = re.split("[.@]", pack.name)[0]
    if name and name != pack.name and (pack / "web" / "docs").is_dir():
        routes.static(f"/extensions/{name}/docs", pack / "web" / "docs")
