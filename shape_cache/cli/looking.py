"""`list`, `show` and `verify`, which change nothing."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..buckets.extent import extent
from ..buckets.header import Header
from ..buckets.machine import visible_changes
from ..store import Store, UnreadableBucket
from ..store.bucket_file import Content, OtherFormat
from ..store.opening import COMFYUI_STORE
from ..store.paths import StoredFile
from ..util.amounts import count_words, size_words
from ..util.process import variable
from .console import FOUND_FAULT, Answer, date_words, progress, table
from .targets import entries_of, targets


def list_models(store: Store, arguments: argparse.Namespace) -> Answer:
    models = sorted((_model(store, model) for model in store.models()), key=lambda model: -(model["used_at"] or 0))
    total, limit = sum(model["bytes"] for model in models), store.config.max_size
    rows = [
        (
            *(model["model_hash"], model["architecture"] or "", model["buckets"], model["pinned"] or ""),
            *(size_words(model["bytes"]), date_words(model["used_at"]) if model["used_at"] else ""),
            ", ".join(model["labels"][:-3:-1]),
        )
        for model in models
    ]
    lines = table(("MODEL", "ARCHITECTURE", "BUCKETS", "PINNED", "SIZE", "LAST USED", "FILES"), rows) if rows else []
    count = count_words(sum(model["buckets"] for model in models), "bucket")
    lines.append(f"{count}, {size_words(total)}{f' of {size_words(limit)}' if limit else ''}, in {store.folder}")
    if not arguments.store and store.folder.name != COMFYUI_STORE and not variable("SHAPE_CACHE_DIR"):
        place = Path("ComfyUI", "user", COMFYUI_STORE)
        lines.append(f"ComfyUI keeps its builds elsewhere. To list those, add --store with the path of {place}")
    return Answer({"store": str(store.folder), "bytes": total, "max_bytes": limit, "models": models}, lines)


def show(store: Store, arguments: argparse.Namespace) -> Answer:
    chosen = targets(store, arguments.targets)
    hits = {id: count for target in chosen for id, count in store.read_notes(target.model).hits.items()}
    buckets, problems = list[dict[str, Any]](), []
    for entry in progress(entries_of(store, chosen), "Reading"):
        listing = store.list(entry.model, [entry.id])
        buckets += [_bucket(header, entry) | {"hits": hits.get(entry.id, 0)} for header in listing.headers]
        problems += listing.problems
    buckets.sort(key=lambda bucket: (bucket["model_hash"], bucket["region"], bucket["covers"]))
    rows = [
        (
            *(bucket["id"], bucket["region"], bucket["covers"], bucket["hits"], size_words(bucket["bytes"])),
            date_words(bucket["used_at"]),
            "; ".join([*(mark for mark in ("pinned", "favourite") if bucket[mark]), *bucket["changes"]]),
        )
        for bucket in buckets
    ]
    lines = table(("BUCKET", "REGION", "COVERS", "HITS", "SIZE", "LAST USED", "NOTES"), rows) if rows else []
    for bucket in (bucket for bucket in buckets if (bucket["model_hash"], bucket["id"]) in chosen):
        packages = [(f"package {name}", value) for name, value in bucket["packages"].items()]
        lines += ["", *table((f"KEY OF {bucket['id']}", ""), [*bucket["key"].items(), *packages])]
    return Answer({"buckets": buckets, "problems": problems}, [*lines, *problems] or ["It has no bucket."])


def verify(store: Store, arguments: argparse.Namespace) -> Answer:
    found: dict[str, Any] = {"intact": 0, "damaged": [], "newer": []}
    for entry, content in checked(store, entries_of(store, targets(store, arguments.targets)), "Verifying"):
        if isinstance(content, Content):
            found["intact"] += 1
        else:
            kind = "newer" if isinstance(content, OtherFormat) else "damaged"
            found[kind].append({"model_hash": entry.model, "id": entry.id, "problem": str(content)})
    lines = [f"{item['model_hash']}: {item['problem']}" for item in (*found["damaged"], *found["newer"])]
    lines.append(f"{found['intact']} intact, {len(found['damaged'])} damaged, {len(found['newer'])} of a newer format.")
    return Answer(found, lines, FOUND_FAULT * bool(found["damaged"]))


def checked(
    store: Store, entries: Sequence[StoredFile], doing: str
) -> Iterator[tuple[StoredFile, Content | UnreadableBucket]]:
    """Reads each in full, which does not count as a use. Those that are evicted meanwhile are left out."""
    for entry in progress(entries, doing):
        try:
            yield entry, store.load(entry.model, entry.id)
        except UnreadableBucket as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                yield entry, error


def _model(store: Store, model: str) -> dict[str, Any]:
    entries, notes = store.entries(model), store.read_notes(model)
    return {
        "model_hash": model,
        "architecture": notes.architecture or None,
        "labels": notes.labels,
        "buckets": len(entries),
        "pinned": sum(entry.pinned for entry in entries),
        "bytes": sum(entry.bytes for entry in entries),
        "used_at": max((entry.used_at for entry in entries), default=None),
    }


def _bucket(header: Header, entry: StoredFile) -> dict[str, Any]:
    return {
        **{"id": entry.id, "model_hash": entry.model, "region": header.region_name, **extent(header)},
        **{"bytes": entry.bytes, "used_at": entry.used_at, "pinned": entry.pinned, "favourite": header.favourite},
        **{"built_for": header.built_for and asdict(header.built_for), "build_seconds": header.build_seconds},
        **{"key": header.key, "packages": header.packages, "changes": visible_changes(header.key)},
    }
