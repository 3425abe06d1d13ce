"""Turns what a user typed into models and buckets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..store import Store
from ..store.paths import StoredFile
from .console import Refusal

_FEWEST_DIGITS = 4


class Chosen(NamedTuple):
    model: str
    id: str | None  # None for all of the model

    def __str__(self) -> str:
        return f"bucket {self.id}" if self.id else f"model {self.model}"


def targets(store: Store, words: Sequence[str]) -> list[Chosen]:
    """All are found before any is acted on."""
    models, entries, found = store.models(), store.entries(), list[Chosen]()
    for word in (word.strip() for word in words):
        matches = {Chosen(model, None) for model in models if word in store.read_notes(model).labels}
        if len(start := word.lower().removesuffix(".safetensors")) >= _FEWEST_DIGITS and not matches:
            matches = {Chosen(model, None) for model in models if model.startswith(start)}
            matches |= {Chosen(entry.model, entry.id) for entry in entries if entry.id.startswith(start)}
        if not matches:
            raise Refusal(f"{store.folder} has no model or bucket {word!r}. `shape-cache list` shows what it has.")
        if len(matches) > 1:
            raise Refusal(f"{word!r} could be {' or '.join(sorted(map(str, matches))[:5])}. Give the hash or id.")
        found += matches
    return list(dict.fromkeys(found))


def entries_of(store: Store, chosen: Sequence[Chosen]) -> list[StoredFile]:
    """With no target, all."""
    return [
        entry
        for entry in store.entries()
        if not chosen or (entry.model, None) in chosen or (entry.model, entry.id) in chosen
    ]
