"""`prune`, `remove`, `pin` and `unpin`."""

from __future__ import annotations

import argparse
import math
import time

from ..store import Store, eviction, paths
from ..store.bucket_file import DamagedBucket, OtherFormat
from ..store.paths import StoredFile
from ..util.amounts import count_words, size_words
from .console import FAILED, Answer, Refusal, table
from .looking import checked
from .targets import entries_of, targets


def prune(store: Store, arguments: argparse.Namespace) -> Answer:
    """A damaged bucket goes even if it is pinned, and its pin stays for the next build."""
    entries, causes, newer = store.entries(), dict[StoredFile, str](), dict[StoredFile, str]()
    oldest = -math.inf if arguments.unused_days is None else time.time() - arguments.unused_days * 24 * 3600
    for entry, content in checked(store, entries, "Checking"):
        if isinstance(content, OtherFormat):
            newer[entry] = str(content)
        elif isinstance(content, DamagedBucket):
            causes[entry] = "damaged"
        elif entry.used_at < oldest and not entry.pinned:
            causes[entry] = "unused"
    limit = arguments.max_size or store.config.max_size or math.inf
    rest = [entry for entry in entries if entry not in causes]
    causes |= dict.fromkeys(eviction.evict(rest, limit, lambda entry: entry not in newer), "over the limit")
    problems, leftovers = [], list(eviction.leftovers(store.folder))
    if not arguments.dry_run:
        for entry in causes.copy():
            try:
                if not store.remove_unchanged(entry):
                    del causes[entry]
            except OSError as error:
                problems.append(f"The bucket {entry.id} cannot be removed ({error.strerror}).")
                del causes[entry]
        for path in leftovers:
            path.unlink(missing_ok=True)
    freed = sum(entry.bytes for entry in causes)
    left = sum(entry.bytes for entry in entries) - freed
    notes = [*newer.values(), *problems]
    if left > limit and not problems:
        notes.append("The store stays over the limit: the rest is pinned, in use or of a newer format.")
    rows = [(entry.model, entry.id, size_words(entry.bytes), cause) for entry, cause in causes.items()]
    lines = table(("MODEL", "BUCKET", "SIZE", "CAUSE"), rows) if rows else []
    verb = "Would remove" if arguments.dry_run else "Removed"
    lines.append(
        f"{verb} {count_words(len(rows), 'bucket')} ({size_words(freed)}) "
        f"and {count_words(len(leftovers), 'temporary file')}, which leaves {size_words(left)}."
    )
    removed = [{"model_hash": entry.model, "id": entry.id, "cause": cause} for entry, cause in causes.items()]
    data = {"removed": removed, "temporary_files": len(leftovers), "freed_bytes": freed, "bytes": left}
    return Answer(data | {"dry_run": arguments.dry_run, "notes": notes}, [*lines, *notes], FAILED * bool(problems))


def remove(store: Store, arguments: argparse.Namespace) -> Answer:
    chosen = targets(store, arguments.targets)
    entries = entries_of(store, chosen)
    if not arguments.force and (pinned := [entry.id for entry in entries if entry.pinned]):
        raise Refusal(f"The bucket {pinned[0]} is pinned, so nothing was removed. Unpin it, or add --force.")
    for model, id in chosen:
        if id:
            store.remove_bucket(model, id)
        else:
            store.remove_model(model)
    freed = sum(entry.bytes for entry in entries)
    data = {"removed": [{"model_hash": entry.model, "id": entry.id} for entry in entries], "freed_bytes": freed}
    return Answer(data, [f"Removed {count_words(len(entries), 'bucket')} ({size_words(freed)})."])


def pin(store: Store, arguments: argparse.Namespace, *, pinned: bool) -> Answer:
    chosen = targets(store, arguments.targets)
    for model, id in () if pinned else chosen:
        if id and (model, None) not in chosen and (store.folder / model / paths.MODEL_PIN).exists():
            raise Refusal(f"The bucket {id} is pinned with its whole model. Unpin {model}.")
    for model, id in chosen:
        store.pin(model, id, pinned=pinned)
        for entry in () if id or pinned else store.entries(model):
            store.pin(model, entry.id, pinned=False)
    data = {"pinned" if pinned else "unpinned": [{"model_hash": model, "id": id} for model, id in chosen]}
    return Answer(data, [f"{'Pinned' if pinned else 'Unpinned'} {target}." for target in chosen])
