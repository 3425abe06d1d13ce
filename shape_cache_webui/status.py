"""The accordion's status, as HTML. All text passes through `_element`, which escapes it."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Any

from shape_cache.util.amounts import count_words, size_words

_HEADS = ("Block", "Covers", "Calls served", "Size")


def notice(text: str) -> str:
    return _element("p", text)


def runs_html(runs: Sequence[dict[str, Any]], background: Sequence[dict[str, Any]]) -> str:
    parts = [] if runs else [notice("No generation has used Shape Cache since the WebUI started.")]
    for run in runs:
        facts = [
            *filter(None, [run["label"], *run["sizes"], "frozen" * run["frozen"]]),
            f"{count_words(run['compiled_calls'], 'call')} compiled, {run['eager_calls']} uncompiled",
            f"waited {run['wait_seconds']:.1f} s",
        ]
        parts += [f"<p>{_element('strong', 'Last run: ' + run['summary'])}</p>", notice(" · ".join(facts))]
        if run["reasons"]:
            parts.append(f"<details><summary>Reasons</summary><ul>{_elements('li', run['reasons'])}</ul></details>")
    for build in background:
        parts.append(notice(f"Building {build['region']} in the background ({build['number']} of {build['regions']})."))
    return "".join(parts)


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
