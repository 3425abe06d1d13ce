"""What a request to one of the routes may say. It is refused, with the cause, unless all of it is well-formed."""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Annotated, TypeVar

from aiohttp import http_exceptions, typedefs, web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...shape_cache.runtime.engine import KEPT_RUNS

_LONGEST_BODY = 1024  # bytes; ComfyUI's own limit is made for uploads
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{16}$", description="a string of 16 lowercase hexadecimal digits")]


class Nothing(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class LastRuns(Nothing):
    last: int = Field(KEPT_RUNS, ge=1, le=KEPT_RUNS, description=f"a whole number from 1 to {KEPT_RUNS}")


class OnePrompt(Nothing):
    prompt_id: str = Field(
        pattern="^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", description="a UUID as /prompt gives it"
    )


class OneWorkflow(Nothing):
    workflow_id: str | None = None


class WarmList(Nothing):
    sizes: str = "16x16"
    batches: str = ""
    frames: str = ""
    favourites: str = ""


class OneModel(Nothing):
    model_hash: _Digest


class OneBucket(OneModel):
    bucket_id: _Digest


Form = TypeVar("Form", bound=Nothing)


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def answering_refusals(handler: typedefs.Handler) -> typedefs.Handler:
    """ComfyUI adds its CORS headers to a response that is returned, and not to one that is raised."""

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refusal as refusal:
            return web.json_response({"error": str(refusal)}, status=refusal.status)

    return answer


def query_of(request: web.Request, form: type[Form]) -> Form:
    """With what its path says."""
    try:
        return form.model_validate({**request.query, **request.match_info})
    except ValidationError as error:
        raise _refusal(error, form, "parameter") from None


async def body_of(request: web.Request, form: type[Form]) -> Form:
    query_of(request, Nothing)
    # A page of another site can send a form or plain text unasked, but not this type.
    if request.content_type != "application/json":
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "The Content-Type must be application/json.")
    try:
        return form.model_validate_json(await request.clone(client_max_size=_LONGEST_BODY).read())
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body has more than {_LONGEST_BODY} bytes.") from None
    except (web.RequestPayloadError, http_exceptions.HttpProcessingError):
        raise Refusal(HTTPStatus.BAD_REQUEST, "The body is not encoded as its headers say.") from None
    except ValidationError as error:
        raise _refusal(error, form, "field") from None


def _refusal(error: ValidationError, form: type[Nothing], kind: str) -> Refusal:
    first, known = error.errors()[0], " and ".join(form.model_fields)
    name = str(next(iter(first["loc"]), ""))
    takes = f"only {known}" if known else "none"
    causes = {
        "json_invalid": f"The body is not JSON ({first['msg']}).",
        "model_type": f"The body must be a JSON object with {known}.",
        "missing": f"The body lacks {name}.",
        "extra_forbidden": f"There is no {kind} {_shown(name)}. This route takes {takes}.",
    }
    cause = causes.get(first["type"])
    cause = cause or f"{name} must be {form.model_fields[name].description}, not {_shown(first['input'])}."
    return Refusal(HTTPStatus.BAD_REQUEST, cause)


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
