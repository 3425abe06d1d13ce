"""The HTTP routes. The panel and the nodes' status use nothing else. None of them takes a bucket or a path."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus

import comfyui_version
import torch
from aiohttp import web
from comfy import model_management

from ...shape_cache import __version__
from ...shape_cache.doctor.bug_report import bug_report
from ...shape_cache.doctor.findings import Finding, examine
from ...shape_cache.errors import WarmListError
from ...shape_cache.reporting.catalogue import Catalogue
from ...shape_cache.runtime.engine import KEPT_RUNS
from ...shape_cache.warm_list import read_entries
from ..host import COMFYUI
from . import copies
from .prompts import Busy
from .request_checks import (
    LastRuns,
    Nothing,
    OneBucket,
    OneModel,
    OnePrompt,
    OneWorkflow,
    Refusal,
    WarmList,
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
    routes.get("/shape_cache/warm_list")(answering_refusals(_warm_list))
    routes.get("/shape_cache/bug_report")(answering_refusals(_bug_report))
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
    workflow = query_of(request, OneWorkflow).workflow_id
    return web.json_response(
        {
            "busy": engine.busy,  # read first, so that a job which ends meanwhile is asked about once more
            "background": engine.builder.to_json(),
            "cancelling": engine.busy and model_management.processing_interrupted(),
            "warm_up": engine.warm_ups.under_way(),
            "warm_ups": engine.warm_ups.to_json(workflow),
            "nodes": engine.nodes.to_json(workflow),
            "running": [run.to_json(brief=True) for run in engine.records() if run.state == "running"],
        }
    )


async def _doctor(request: web.Request) -> web.Response:
    query_of(request, Nothing)
    more = [Finding("install", *problem) for problem in filter(None, [copies.twice()])]
    device, store = model_management.get_torch_device(), engine.caches.store.folder
    return web.json_response(await asyncio.to_thread(examine, device, store, more=more))


async def _warm_list(request: web.Request) -> web.Response:
    try:
        read_entries(**query_of(request, WarmList).model_dump())
    except WarmListError as error:
        return web.json_response({"problem": str(error)})
    return web.json_response({"problem": None})


async def _bug_report(request: web.Request) -> web.Response:
    query_of(request, Nothing)

    def text() -> str:
        own = f"Shape Cache {__version__} ({' and '.join(copies.installed())})"
        versions = f"{own} in ComfyUI {comfyui_version.__version__}"
        runs = [run.to_json(brief=True) for run in engine.records()]
        return bug_report(versions, model_management.get_torch_device(), runs, _catalogue().models())

    return web.json_response({"text": await asyncio.to_thread(text)})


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
