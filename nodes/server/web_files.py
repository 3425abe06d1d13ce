"""Serves the pack's scripts, help and templates where its folder's name keeps ComfyUI from doing so."""

from __future__ import annotations

import re
from pathlib import Path

from aiohttp import typedefs, web


def serve_web_files(app: web.Application) -> None:
    """A middleware, because aiohttp matches no route that has a space in it, as `shape-cache (1)` would need."""
    pack = Path(__file__).parents[2]
    if re.fullmatch(r"[\w-]+", pack.name, re.ASCII):
        return
    folders = {
        f"/extensions/{pack.name}": pack / "web",
        f"/api/workflow_templates/{pack.name}": pack / "example_workflows",
        # The front end asks for help under the name up to its first dot or @, as in `shape-cache-0.1.0`.
        f"/extensions/{re.split('[.@]', pack.name)[0]}/docs": pack / "web" / "docs",
    }
    files = {
        f"{prefix}/{path.relative_to(folder).as_posix()}": path
        for prefix, folder in folders.items()
        for path in folder.rglob("*.*")
    }

    async def own_files(request: web.Request, handler: typedefs.Handler) -> web.StreamResponse:
        if request.method in ("GET", "HEAD") and request.path in files:
            return web.FileResponse(files[request.path])
        return await handler(request)

    app.middlewares.append(web.middleware(own_files))
