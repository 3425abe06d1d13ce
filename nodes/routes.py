"""The HTTP routes."""

from __future__ import annotations

from aiohttp import web

from .state import models, report


def add_routes(routes: web.RouteTableDef) -> None:
    routes.get("/shape_cache/status")(_status)


async def _status(request: web.Request) -> web.Response:
    return web.json_response(report.to_json(models.all()))
