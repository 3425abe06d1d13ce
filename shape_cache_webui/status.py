"""The accordion's status, as HTML. All text passes through `_element`, which escapes it."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Any

from shape_cache.util.amounts import count_words, size_words

_HEADS = ("Block", "Covers", "Calls served", "Size")


def notice(text: str) -> str:
    return _element("p", text)


def runs_html(runs: Sequence[dict[str, Any]], models: Sequence[dict[str, Any]]) -> str:
    """With what their models have gained or, before any run, what the one that was used last has."""
    parts = [] if runs else [notice("No generation has used Shape Cache since the WebUI started.")]
    for run in runs:
        facts = [
            *filter(None, [run["label"], *run["sizes"], "frozen" * run["frozen"]]),
            f"{count_words(run['compiled_calls'], 'call')} compiled, {run['eager_calls']} uncompiled",
            f"waited {run['wait_seconds']:.1f} s",
        ]
        parts.append(f"<p>{_element('strong', 'Last run: ' + run['summary'])}</p>")
        parts.append(_elements("p", filter(None, [run["advice"], " · ".join(facts)])))
        if run["reasons"]:
            parts.append(f"<details><summary>Reasons</summary><ul>{_elements('li', run['reasons'])}</ul></details>")
    gains = {run["model_hash"]: run["gain"] for run in runs}
    for model in [model for model in models if model["model_hash"] in gains] if runs else models[:1]:
        if any(policy["warm"] for policy in model["policies"]):
            speed = None if gains.get(model["model_hash"]) else model["speed_words"]
            parts.append(_elements("p", filter(None, [speed, model["saved_words"]])))
    return "".join(parts)


def builds_html(background: Sequence[dict[str, Any]], running: Sequence[dict[str, Any]]) -> str:
    """The page's script asks again while one of these is shown."""
    builds = [("Waiting to build" if it["seconds"] is None else "Building in the background", it) for it in background]
    builds += [("Building", run["activity"]) for run in running if (run["activity"] or {}).get("time_left")]
    lines = (
        f"{what}: {it['time_left']} · {it['region']}, part {it['number']} of {it['regions']}" for what, it in builds
    )
    return "".join(f'<div class="shape-cache-building">{notice(line)}</div>' for line in lines)


def report_html(report: str) -> str:
    look = "margin: 6px 0; padding: 2px 10px; border: 1px solid; border-radius: 6px"
    button = f'<button class="shape-cache-copy" style="{look}">Copy a report for a bug tracker</button>'
    return f"<div>{button}<div hidden>{_element('pre', report)}</div></div>"


def models_html(models: Sequence[dict[str, Any]], folder: object) -> str:
    parts = []
    for model in (model for model in models if model["bytes"] or model["problems"]):
        buckets = [bucket for policy in model["policies"] for bucket in policy["buckets"]]
        name = ", ".join(model["labels"][-3:]) or model["architecture"] or model["model_hash"]
        count = count_words(len(buckets) + model["unlisted_buckets"], "build")
        title = _element("summary", f"{name}: {count}, {size_words(model['bytes'])}")
        rows = "".join(f"<tr>{_elements('td', _cells(bucket))}</tr>" for bucket in buckets)
        table = f"<table><tr>{_elements('th', _HEADS)}</tr>{rows}</table>"
        parts.append(f"<details>{title}{table}{_elements('p', model['problems'])}</details>")
    return notice(f"Stored in {folder}:" if parts else f"No build is stored in {folder} yet.") + "".join(parts)


def _cells(bucket: dict[str, Any]) -> tuple[Any, ...]:
    size = "not on disk" if bucket["bytes"] is None else size_words(bucket["bytes"])
    return bucket["region"], ". ".join(filter(None, (bucket["covers"], bucket["unusable"]))), bucket["hits"], size


def _elements(tag: str, texts: Iterable[object]) -> str:
    return "".join(_element(tag, text) for text in texts)


def _element(tag: str, text: object) -> str:
    return f"<{tag}>{html.escape(str(text))}</{tag}>"
