"""The HTTP routes. The panel and the nodes' status use nothing else. None of them takes a bucket or a path."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web
from comfy import model_management

from ..shape_cache.doctor import examine
from ..shape_cache.report import KEPT_RUNS
from .jobs import Busy
from .request_checks import Refusal, answering_refusals, digests_in, prompt_id_in, query_of, whole_number
from .state import builder, jobs, models, node_log, report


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
    query_of(request)
    more = {"background": builder.to_json(), "store": models.store.status()}
    return web.json_response(report.to_json(models.all()) | more)


async def _models(request: web.Request) -> web.Response:
    query_of(request)
    # In a thread, like all that touches the store: it may be on a slow share, and this loop serves the whole page.
    listed = await asyncio.to_thread(lambda: models.catalogue().models())
    return web.json_response({"store": str(models.store.folder), "models": listed})


async def _runs(request: web.Request) -> web.Response:
    last = whole_number("last", query_of(request, "last").get("last", str(KEPT_RUNS)), 1, KEPT_RUNS)
    return web.json_response({"runs": [run.to_json() for run in report.runs()[-last:]]})


async def _runs_of_prompt(request: web.Request) -> web.Response:
    query_of(request)
    id = prompt_id_in(request)
    if runs := [run.to_json() for run in report.runs() if run.prompt_id == id]:
        return web.json_response({"runs": runs})
    raise Refusal(
        HTTPStatus.NOT_FOUND,
        f"There is no run of prompt {id}. It has not reached a Compile node, ComfyUI served it from its cache, "
        f"or it is older than the last {KEPT_RUNS} runs of this process.",
    )


async def _nodes(request: web.Request) -> web.Response:
    return web.json_response(
        {
            "busy": jobs.busy,  # read first, so that a job which ends meanwhile is asked about once more
            "background": builder.to_json(),
            "warm_up": jobs.warm_up,
            "nodes": node_log.to_json(query_of(request, "workflow_id").get("workflow_id")),
            "running": [run.to_json(brief=True) for run in report.runs() if run.state == "running"],
        }
    )


async def _doctor(request: web.Request) -> web.Response:
    query_of(request)
    return web.json_response(await asyncio.to_thread(examine, model_management.get_torch_device(), models.store.folder))


async def _remove_bucket(request: web.Request) -> web.Response:
    model, id = await digests_in(request, "model_hash", "bucket_id")
    await _remove(model, f"bucket {id} of model {model}", lambda: models.catalogue().remove_bucket(model, id))
    return web.json_response({"removed": {"model_hash": model, "bucket_id": id}})


async def _remove_model(request: web.Request) -> web.Response:
    (model,) = await digests_in(request, "model_hash")
    await _remove(model, f"model {model}", lambda: models.catalogue().remove_model(model))
    return web.json_response({"removed": {"model_hash": model}})


async def _remove(model: str, name: str, remove: Callable[[], bool]) -> None:
    def while_idle() -> bool:
        with jobs.keeping_idle(model):
            return remove()

    try:
        found = await asyncio.to_thread(while_idle)
    except Busy:
        raise Refusal(HTTPStatus.CONFLICT, "The running job uses this model. Try again when it has ended.") from None
    except OSError as error:
        raise Refusal(HTTPStatus.CONFLICT, f"The store refused to remove {name}: {error.strerror or error}.") from None
    if not found:
        raise Refusal(HTTPStatus.NOT_FOUND, f"There is no {name}.")
