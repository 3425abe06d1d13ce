"""Test-only ComfyUI nodes and routes. It is installed beside the pack, and knows nothing of it."""

import asyncio
import functools
import gc
import sys
import threading
import types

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
    import sympy
    from aiohttp import web
    from server import PromptServer

    # ComfyUI collects every ten seconds, and would walk all that it has imported and traced.
    gc.freeze()
    sys.modules["__main__"].gc = types.SimpleNamespace(collect=functools.partial(gc.collect, 1))
    _simplify = functools.cache(sympy.simplify)  # Inductor asks it about the same indices again and again
    routes = {"counts": counts, "state": state.leftovers, "memory": state.memory, "gpu": state.gpu}
    for name, read in (routes | {"measured": measuring.measured.copy}).items():

        @PromptServer.instance.routes.get(f"/probe/{name}")
        async def _answer(request, read=read):
            return web.json_response(read())

    @PromptServer.instance.routes.post("/probe/kernels")
    async def _take_kernels(request):
        """Only tests ask for this, so the builds that a benchmark times stay a user's."""
        sympy.simplify = _simplify
        return web.json_response(state.take_kernels(await request.json()))

    @PromptServer.instance.routes.get("/probe/ended/{id}")
    async def _has_ended(request):
        """It waits for a few seconds. Asking for the history again and again would slow the job down."""
        queue, id = PromptServer.instance.prompt_queue, request.match_info["id"]

        def wait():
            with _ended:
                return _ended.wait_for(lambda: id in queue.history, 3)

        return web.json_response(await asyncio.to_thread(wait))

    def _tell_after(task_done, *args, **kwargs):
        task_done(*args, **kwargs)
        with _ended:
            _ended.notify_all()

    _ended, _queue = threading.Condition(), PromptServer.instance.prompt_queue
    _queue.task_done = functools.partial(_tell_after, _queue.task_done)
