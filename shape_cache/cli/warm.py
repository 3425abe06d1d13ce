"""`shape-cache warm`: warms a running ComfyUI from an API workflow. It imports no torch."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path
from typing import Any

from ..errors import ShapeCacheError, WarmListError
from ..util.files import read_text
from ..warm_list import GUIDANCE, read_entries, result_lines
from .console import BAD_INPUT, CANCELLED, FAILED, FOUND_FAULT
from .warm_prompt import NODE, warm_up_prompt

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 300  # a build holds Python's lock for a while


class _ServerError(ShapeCacheError):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workflow", type=Path, help="in API format, with a Compile node")
    parser.add_argument("--url", default="http://127.0.0.1:8188", help="of the running ComfyUI; default %(default)s")
    parser.add_argument("--sizes", default="", help="such as '1024x1024, 1280x720x81' or min..optimal..max")
    parser.add_argument("--list", type=Path, metavar="FILE", help="a text file of further sizes")
    parser.add_argument("--batches", default="", help="such as '1, 2'; default 1")
    parser.add_argument("--frames", default="", help="frame counts for the sizes that name none")
    parser.add_argument("--guidance", choices=GUIDANCE, default="off", help="on is a cfg above 1; default off")
    parser.add_argument("--favourites", default="", help="sizes that get an exact, tuned build of their own")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def main(arguments: argparse.Namespace) -> int:
    try:
        lists = {name: getattr(arguments, name) for name in ("sizes", "batches", "frames", "guidance", "favourites")}
        if arguments.list:
            lists["sizes"] = f"{_text_of(arguments.list)}\n{lists['sizes']}"
        read_entries(**lists)
        lists["sizes"] += f"\n# {uuid.uuid4()}"  # or ComfyUI would answer from its cache, whatever the store holds
        results = _run(_address(arguments.url), warm_up_prompt(_json_of(arguments.workflow), lists))
    except ShapeCacheError as error:
        print(f"shape-cache warm: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, WarmListError) else FAILED
    except KeyboardInterrupt:
        print("Cancelled. What was built is kept.", file=sys.stderr)
        return CANCELLED
    if arguments.json:
        print(json.dumps({"samplers": results}, indent=2))
    else:
        for id, entries in results.items():
            print(f"Node {id}:", "\n  ".join(result_lines(entries)))
    return 0 if all(entry["covered"] for entries in results.values() for entry in entries) else FOUND_FAULT


def _run(url: str, prompt: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    if NODE not in _ask(url, f"/object_info/{NODE}"):
        raise _ServerError(f"The ComfyUI at {url} has no Warm-up node. Install or update Shape Cache there.")
    id, shown = _ask(url, "/prompt", {"prompt": prompt})["prompt_id"], None
    try:
        while True:
            queued = [item[1] for items in _ask(url, "/queue").values() for item in items]
            if history := _ask(url, f"/history/{id}").get(id):
                break
            if id not in queued:
                raise _ServerError("The warm-up has left ComfyUI's queue without running.")
            now = _ask(url, "/shape_cache/nodes")["warm_up"]
            is_ours = now and now["prompt_id"] == id
            line = "{number} of {entries}: {entry}".format(**now) if is_ours else shown or "Queued"
            if line != shown:
                print(shown := line, file=sys.stderr, flush=True)
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        with contextlib.suppress(_ServerError):
            _ask(url, "/queue", {"delete": [id]})
            _ask(url, "/interrupt", {"prompt_id": id})
        raise
    if not history["status"]["completed"]:
        error = dict(history["status"]["messages"]).get("execution_error")
        cause = "Node {node_id} ({node_type}) failed: {exception_message}".format(**error) if error else None
        raise _ServerError(cause.strip() if cause else "The warm-up was cancelled in ComfyUI.")
    ours = [name for name, node in prompt.items() if name.startswith("warm-up ")]
    if missing := [name for name in ours if name not in history["outputs"]]:
        raise _ServerError(f"ComfyUI refused the inputs of {missing[0]}; its log has the cause.")
    return {name.removeprefix("warm-up "): history["outputs"][name]["shape_cache_warm_up"] for name in ours}


def _ask(url: str, route: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + route, data, {"Content-Type": "application/json"})
    # No proxy: a deploy step's is for the way out, and would not find the server.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=_ANSWER_SECONDS) as response:
            return json.loads(response.read() or "{}")
    except urllib.error.HTTPError as error:
        raise _ServerError(f"ComfyUI refused {route}: {_causes(error)}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _ServerError(f"No ComfyUI answers at {url} ({getattr(error, 'reason', error)}).") from None


def _causes(error: urllib.error.HTTPError) -> str:
    try:
        answer = json.load(error)
        problems = [item for node in answer["node_errors"].values() for item in node["errors"]] or [answer["error"]]
        return "; ".join(f"{problem['message']}: {problem['details']}" for problem in problems)
    except (KeyError, TypeError, ValueError):
        return f"status {error.code}"


def _address(url: str) -> str:
    url = url.strip().rstrip("/")
    if "://" in url and not url.lower().startswith(("http://", "https://")):
        raise WarmListError(f"--url must start with http:// or https://, not {url!r}.")
    return url if "://" in url else f"http://{url}"


def _text_of(path: Path) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise WarmListError(f"{path} cannot be read ({error.strerror}).") from None


def _json_of(path: Path) -> Any:
    try:
        return json.loads(_text_of(path))
    except json.JSONDecodeError as error:
        raise WarmListError(f"{path} is not JSON ({error}).") from None
