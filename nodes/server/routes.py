"""The HTTP routes. The panel and the nodes' status use nothing else. None of them takes a bucket or a path."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus

import torch
from aiohttp import web
from comfy import model_management

from ...shape_cache.doctor.findings import examine
from ...shape_cache.reporting.catalogue import Catalogue
from ...shape_cache.runtime.engine import KEPT_RUNS
from ..host import COMFYUI
from .prompts import Busy
from .request_checks import (
    LastRuns,
    Nothing,
    OneBucket,
    OneModel,
    OnePrompt,
    OneWorkflow,
    Refusal,
    answering_refusals,
    body_of,
    query_of,
)
from .state import engine


def add_routes(routes: web.RouteTableDef) -> None:
    routes.get("/shape_cache/status")(answering_refusals(_status))
    routes.get("/shape_cache/models")(answering_refusals(_models))
    routes.get("/shape_cache/runs")(answering_refusals(_runs))
    routes.get("/shape_cache/runs/{prompt_id}")(answering_refusals(_runs_of_prompt))
    routes.get("/shape_cache/nodes")(answering_refusals(_nodes))
    routes.get("/shape_cache/doctor")(answering_refusals(_doctor))
    routes.post("/shape_cache/remove_bucket")(answering_refusals(_remove_bucket))
    routes.post("/shape_cache/remove_model")(answering_refusals(_remove_model))


async def _status(request: web.Request) -> web.Response:
    query_of(request, Nothing)
    return web.json_response(engine.status())


async def _models(request: web.Request) -> web.Response:
    query_of(request, Nothing)
    # In a thread, like all that touches the store: it may be on a slow share, and this loop serves the whole page.
    listed = await asyncio.to_thread(lambda: _catalogue().models())
    return web.json_response({"store": str(engine.caches.store.folder), "models": listed})


async def _runs(request: web.Request) -> web.Response:
    last = query_of(request, LastRuns).last
    return web.json_response({"runs": [run.to_json() for run in engine.records()[-last:]]})


async def _runs_of_prompt(request: web.Request) -> web.Response:
    id = query_of(request, OnePrompt).prompt_id
    if runs := [run.to_json() for run in engine.records() if run.prompt_id == id]:
        return web.json_response({"runs": runs})
    raise Refusal(
        HTTPStatus.NOT_FOUND,
        f"There is no run of prompt {id}. It has not reached a Compile node, ComfyUI served it from its cache, "
        f"or it is older than the last {KEPT_RUNS} runs of this process.",
    )


async def _nodes(request: web.Request) -> web.Response:
    return web.json_response(
        {
            "busy": engine.busy,  # read first, so that a job which ends meanwhile is asked about once more
            "background": engine.builder.to_json(),
            "warm_up": engine.warm_up,
            "nodes": engine.nodes.to_json(query_of(request, OneWorkflow).workflow_id),
            "running": [run.to_json(brief=True) for run in engine.records() if run.state == "running"],
        }
    )


async def _doctor(request: web.Request) -> web.Response:
    query_of(request, Nothing)
    return web.json_response(
        await asyncio.to_thread(examine, model_management.get_torch_device(), engine.caches.store.folder)
    )


async def _remove_bucket(request: web.Request) -> web.Response:
    body = await body_of(request, OneBucket)
    model, id = body.model_hash, body.bucket_id
    await _remove(model, f"bucket {id} of model {model}", lambda: _catalogue().remove_bucket(model, id))
    return web.json_response({"removed": {"model_hash": model, "bucket_id": id}})


async def _remove_model(request: web.Request) -> web.Response:
    model = (await body_of(request, OneModel)).model_hash
    await _remove(model, f"model {model}", lambda: _catalogue().remove_model(model))
    return web.json_response({"removed": {"model_hash": model}})


def _catalogue() -> Catalogue:
    return engine.catalogue({model_management.get_torch_device(), torch.device("cpu")}, COMFYUI)


async def _remove(model: str, name: str, remove: Callable[[], bool]) -> None:
    def while_idle() -> bool:
        with engine.keeping_idle(model):
            return remove()

    try:
        found = await asyncio.to_thread(while_idle)
    except Busy:
        raise Refusal(HTTPStatus.CONFLICT, "The running job uses this model. Try again when it has ended.") from None
    except OSError as error:
        raise Refusal(HTTPStatus.CONFLICT, f"The store refused to remove {name}: {error.strerror or error}.") from None
    if not found:
        raise Refusal(HTTPStatus.NOT_FOUND, f"There is no {name}.")
