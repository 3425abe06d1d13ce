"""`export`, `import` and `push`, which take buckets to other machines."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..buckets.header import Header
from ..buckets.machine import visible_changes
from ..store import Store, archive
from ..store.bucket_file import Content, OtherFormat
from ..store.remote import Remote, in_thread
from ..store.uploads import UPLOAD_SECONDS
from ..util.amounts import count_words, size_words
from .console import FAILED, FOUND_FAULT, Answer, Refusal, progress
from .looking import checked
from .targets import entries_of, targets


def export(store: Store, arguments: argparse.Namespace) -> Answer:
    path, skipped = arguments.output.expanduser(), list[str]()
    if path.is_dir() or (path.exists() and not arguments.force):
        raise Refusal(f"{path} exists. Name a new file{'' if path.is_dir() else ', or add --force'}.")
    try:
        headers = archive.write(path, store, _intact(store, arguments, "Exporting", skipped))
    except OSError as error:
        raise Refusal(f"{path} cannot be written ({error.strerror}).", FAILED) from None
    size = path.stat().st_size
    line = f"Exported {count_words(len(headers), 'bucket')} to {path} ({size_words(size)})."
    data = {"file": str(path), "bytes": size, "buckets": len(headers), "skipped": skipped}
    return Answer(data, [*skipped, line], FOUND_FAULT * bool(skipped))


def take_in(store: Store, arguments: argparse.Namespace) -> Answer:
    with contextlib.closing(archive.Archive(arguments.file.expanduser(), store.config.max_size)) as source:
        found = {member: source.check(member) for member in progress(source.members, "Checking")}
        headers = [content for content in found.values() if isinstance(content, Header)]
        skipped = [str(content) for content in found.values() if isinstance(content, OtherFormat)]
        environments = _environments(headers)
        notes = list(map(_environment_words, environments))
        if arguments.strict and (skipped or any(item["changes"] for item in environments)):
            raise Refusal(" ".join([*skipped, *notes, "Nothing was imported."]), FOUND_FAULT)
        for model in {header.key["model"] for header in headers}:
            store.own_folder(model)
        new, others = 0, archive.companions(headers)
        room = Counter[str]()  # the size limit counts only buckets, so nothing else may be much larger than they are
        for item in (item for item in found if isinstance(found[item], Header)):
            room[item.filename.partition("/")[0]] += 2 * item.file_size
        wanted = [
            item
            for item in found
            if isinstance(found[item], Header)
            or (item.filename in others and item.file_size <= room[item.filename.partition("/")[0]])
        ]
        for member in progress(wanted, "Importing"):
            new += source.unpack(member, store) and found[member] is not None
    evicted = len(store.tidy(headers))
    lines = [f"Imported {count_words(new, 'bucket')} into {store.folder}; it had {len(headers) - new} already."]
    lines += [f"{count_words(evicted, 'older bucket')} had to make room."] * bool(evicted)
    data = {"imported": new, "present": len(headers) - new, "evicted": evicted, "skipped": skipped}
    return Answer(data | {"environments": environments}, [*lines, *notes, *skipped], FOUND_FAULT * bool(skipped))


def push(store: Store, arguments: argparse.Namespace) -> Answer:
    config = store.config.remote
    if config is None or config.read_only:
        raise Refusal("The remote is set to read-only." if config else "There is no remote: set SHAPE_CACHE_REMOTE.")
    remote, skipped, sent = Remote(config), list[str](), 0
    for header, _, data in _intact(store, arguments, "Uploading", skipped):
        try:
            if not sent:
                in_thread(remote.check).result(config.timeout)
            in_thread(functools.partial(remote.upload, header, data)).result(UPLOAD_SECONDS)
        except Exception as error:
            raise Refusal(f"{remote.failure(error)} It has taken {count_words(sent, 'bucket')}.", FAILED) from None
        sent += 1
    if not sent:
        raise Refusal(f"{store.folder} has no intact bucket to upload.")
    line = f"Uploaded {count_words(sent, 'bucket')} to {config.shown_url}."
    return Answer(
        {"remote": config.shown_url, "buckets": sent, "skipped": skipped}, [*skipped, line], FOUND_FAULT * bool(skipped)
    )


def _intact(store: Store, arguments: argparse.Namespace, doing: str, skipped: list[str]) -> Iterator[Content]:
    for _, content in checked(store, entries_of(store, targets(store, arguments.targets)), doing):
        if isinstance(content, Content):
            yield content
        else:
            skipped.append(f"{content} It was left out.")


def _environments(headers: list[Header]) -> list[dict[str, Any]]:
    counts = Counter(
        (item.key.get("device"), item.key.get("thread count"), *visible_changes(item.key)) for item in headers
    )
    return [
        {"buckets": count, "device": device, "threads": threads, "changes": changes}
        for (device, threads, *changes), count in counts.items()
    ]


def _environment_words(item: dict[str, Any]) -> str:
    count, device = count_words(item["buckets"], "bucket"), f"{item['device']}"
    if changes := ", and ".join(item["changes"]):
        return f"{count}: built for another environment, and of no use with this Python ({changes})."
    return f"{count}: built for {device}{' and a thread count of ' + item['threads'] if item['threads'] else ''}."
