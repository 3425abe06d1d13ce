"""Reads a warm-up list as people type it. It needs no torch, and refuses the whole list for one bad entry."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .buckets.workload import Workload
from .errors import WarmListError

MOST_ENTRIES = 1000
GUIDANCE = {"off": (False,), "on": (True,), "both": (False, True)}
_LIMITS = {"side": (16, 16384), "frame count": (1, 16384), "batch": (1, 4096)}
_TIMES = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*"
_SIZE = re.compile(rf"([0-9]{{1,9}}){_TIMES}([0-9]{{1,9}})(?:{_TIMES}([0-9]{{1,9}}))?")
_RANGE = re.compile(r"\s*(?:\.{2,3}|/|-|\N{EN DASH})\s*")

Listed = str | int | Iterable[str | int | tuple[int, ...]]
_Numbers = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    width: int
    height: int
    frames: int
    batch: int
    guidance: bool
    favourite: bool

    def __str__(self) -> str:
        words = str(Workload(self.width, self.height, self.frames, self.batch))
        return words + " with guidance" * self.guidance + " (favourite)" * self.favourite


def read_entries(
    sizes: Listed, batches: Listed = "", frames: Listed = "", guidance: str = "off", favourites: Listed = ""
) -> list[Entry]:
    """Each size at each batch, frame count and guidance, once. A size's own frame count stands for `frames`."""
    if not isinstance(guidance, str) or guidance not in GUIDANCE:
        raise WarmListError(f"guidance must be 'off', 'on' or 'both', not {guidance!r}.")
    batch_list = _read("batches", batches, lambda text: _count(text, "batch")) or [(1,)]
    frame_list = _read("frames", frames, lambda text: _count(text, "frame count")) or [(1,)]
    listed = [(size, False) for size in _read("sizes", sizes, _size)]
    listed += [(size, True) for size in _read("favourites", favourites, _size)]
    entries: dict[Entry, None] = {}
    for size, favourite in listed:
        for length, batch, guided in itertools.product(
            [size[2:]] if size[2:] else frame_list, batch_list, GUIDANCE[guidance]
        ):
            entry = Entry(size[0], size[1], length[0], batch[0], guided, favourite)
            entries[entry] = None
            if len(entries) > MOST_ENTRIES:
                raise WarmListError(
                    f"The list has more than {MOST_ENTRIES:,} entries, from {entry} on. Each size counts once for "
                    "each batch, frame count and guidance. With 'any size' and 'any batch' on, a few cover all."
                )
    if not entries:
        raise WarmListError("The list has no size. Give one such as 1024x1024.")
    return list(entries)


def _read(field: str, given: Listed, one: Callable[[str], _Numbers]) -> list[_Numbers]:
    found: list[_Numbers] = []
    for line, text in _items(field, given):
        try:
            found += _range([one(part) for part in _RANGE.split(text)])
        except ValueError as error:
            shown = text if len(text) <= 60 else f"{text[:57]}..."
            raise WarmListError(f"In {field}, {shown!r} on line {line} {error}.") from None
    return list(dict.fromkeys(found))


def _items(field: str, given: Listed) -> Iterator[tuple[int, str]]:
    if not isinstance(given, (str, int, Iterable)):
        raise WarmListError(f"{field} must be text or a list, not {given!r}.")
    items = [given] if isinstance(given, (str, int)) else given
    text = "\n".join("x".join(map(str, item)) if isinstance(item, (tuple, list)) else str(item) for item in items)
    # Wide digits and commas, hard spaces, and the marks that come along unseen when text is pasted.
    text = "".join(letter for letter in unicodedata.normalize("NFKC", text) if unicodedata.category(letter) != "Cf")
    for number, line in enumerate(text.splitlines(), 1):
        parts = re.split("[,;]", re.split("#|//", line)[0])
        yield from ((number, part.strip()) for part in parts if part.strip())


def _range(ends: list[_Numbers]) -> list[_Numbers]:
    """The optimal one comes first, since a bucket is tuned for the sizes of the call that builds it."""
    if len(ends) > 3 or len(set(map(len, ends))) > 1:
        raise ValueError("is no range; write min..max or min..optimal..max, all with or all without frames")
    if any(low > high for pair in itertools.pairwise(ends) for low, high in zip(*pair, strict=True)):
        raise ValueError("does not go from the least to the most")
    return [ends[1], ends[0], ends[2]] if len(ends) == 3 else ends


def _size(text: str) -> _Numbers:
    if not (found := _SIZE.fullmatch(text)):
        raise ValueError("is no size; write it as 1024x1024, or with frames as 1280x720x81")
    kinds = ("side", "side", "frame count")
    return tuple(_within(int(number), kind) for number, kind in zip(found.groups(), kinds, strict=True) if number)


def _count(text: str, kind: str) -> _Numbers:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError("is no whole number")
    return (_within(int(text), kind),)


def _within(number: int, kind: str) -> int:
    low, high = _LIMITS[kind]
    if not low <= number <= high:
        raise ValueError(f"has a {kind} of {number}, which is not from {low} to {high}")
    return number


def result_lines(results: Sequence[dict[str, Any]]) -> list[str]:
    """A warm-up's results for people, the count first, and then what is not covered."""

    def words(result: dict[str, Any]) -> str:
        if not result["covered"]:
            return f"NOT covered: {result['reason']}"
        return f"covered, {result['built']} built" if result["built"] else "covered"

    count = f"{sum(result['covered'] for result in results)} of {len(results)} covered"
    ordered = sorted(results, key=lambda result: result["covered"])
    return [count, *(f"{result['entry']}: {words(result)}" for result in ordered)]
