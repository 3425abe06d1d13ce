"""Reads what a request to one of the routes says, and refuses it, with the cause, unless all of it is well-formed."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from http import HTTPStatus

from aiohttp import http_exceptions, typedefs, web

from ..shape_cache.digest import is_digest

_LONGEST_BODY = 1024  # bytes; ComfyUI's own limit is made for uploads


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


def query_of(request: web.Request, *known: str) -> dict[str, str]:
    _check_names("parameter", request.query, known)
    return dict(request.query)


def whole_number(name: str, text: str, low: int, high: int) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and low <= int(text) <= high):
        raise Refusal(
            HTTPStatus.BAD_REQUEST, f"{name} must be a whole number from {low} to {high}, not {_shown(text)}."
        )
    return int(text)


def prompt_id_in(request: web.Request) -> str:
    id: str = request.match_info["prompt_id"]
    if not re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", id):
        raise Refusal(HTTPStatus.BAD_REQUEST, f"prompt_id must be a UUID as /prompt gives it, not {_shown(id)}.")
    return id


async def digests_in(request: web.Request, *names: str) -> list[str]:
    """The fields of a JSON body that has exactly these, each a hash or an id."""
    query_of(request)
    # A page of another site can send a form or plain text unasked, but not this type.
    if request.content_type != "application/json":
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "The Content-Type must be application/json.")
    data = b""
    try:
        while len(data) <= _LONGEST_BODY and (chunk := await request.content.read(_LONGEST_BODY)):
            data += chunk
    except (web.RequestPayloadError, http_exceptions.HttpProcessingError):
        raise Refusal(HTTPStatus.BAD_REQUEST, "The body is not encoded as its headers say.") from None
    if len(data) > _LONGEST_BODY:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body has more than {_LONGEST_BODY} bytes.")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body is not JSON ({error}).") from None
    if not isinstance(body, dict):
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body must be a JSON object with {' and '.join(names)}.")
    _check_names("field", body, names)
    for name in names:
        if name not in body:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"The body lacks {name}.")
        if not is_digest(body[name]):
            cause = f"{name} must be a string of 16 lowercase hexadecimal digits, not {_shown(body[name])}."
            raise Refusal(HTTPStatus.BAD_REQUEST, cause)
    return [body[name] for name in names]


def _check_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            takes = f"only {' and '.join(known)}" if known else "none"
            raise Refusal(HTTPStatus.BAD_REQUEST, f"There is no {kind} {_shown(name)}. This route takes {takes}.")


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
