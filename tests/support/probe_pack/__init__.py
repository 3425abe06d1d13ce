"""Test-only ComfyUI nodes and routes. It is installed beside the pack, and knows nothing of it."""

import asyncio
import gc
import sys

from . import faults, measuring, models, newer, packs, patches, replacing, state, weights
from .base import Node
from .counting import counts

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "faults",
    "measuring",
    "models",
    "newer",
    "packs",
    "patches",
    "replacing",
    "state",
    "weights",
]
NODE_CLASS_MAPPINGS = {node.__name__: node for node in Node.__subclasses__()}

if "server" in sys.modules:
    from aiohttp import web
    from server import PromptServer

    gc.freeze()  # ComfyUI collects every ten seconds, and would walk all that it has imported
    routes = {"counts": counts, "state": state.leftovers, "memory": state.memory, "gpu": state.gpu}
    for name, read in (routes | {"measured": measuring.measured.copy}).items():

        @PromptServer.instance.routes.get(f"/probe/{name}")
        async def _answer(request, read=read):
            return web.json_response(read())

    @PromptServer.instance.routes.get("/probe/ended/{id}")
    async def _has_ended(request):
        """It waits for a few seconds. Asking for the history again and again would slow the job down."""
        for turn in range(100):
            if request.match_info["id"] in PromptServer.instance.prompt_queue.history:
                return web.json_response(True)
            await asyncio.sleep(0.003 + turn / 2000)
        return web.json_response(False)
