"""Sizes, times and counts, as people type and read them."""

from __future__ import annotations

import bisect
import re

_PREFIXES = "kmgt"
_ROUND_SECONDS = (0, 1, 2, 3, 5, 10, 15, 20, 30, 45, *(60 * n for n in (1, 2, 3, 5, 10, 15, 20, 30, 45, 60)))


def parse_size(text: str) -> int | None:
    """Bytes, or None for no limit. A bare number is refused: taken for bytes, it would empty a store."""
    text = text.strip().lower()
    if text in ("0", "none", "off", "unlimited"):
        return None
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)\s*([kmgt])(i?)b?", text)
    if not found:
        raise ValueError("must be a size with its unit, such as 10 GB, 1.5 GiB or 500 MB, or 0 for no limit")
    return round(float(found[1]) * (1024 if found[3] else 1000) ** (_PREFIXES.index(found[2]) + 1)) or None


def size_words(size: int) -> str:
    power = min((len(str(round(size * 1.0005))) - 1) // 3, len(_PREFIXES))
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def count_words(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def time_words(seconds: float) -> str:
    if seconds < 59.5:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.0f} h"


def span_words(least: float, most: float) -> str:
    """With both ends rounded outwards."""
    steps = (*_ROUND_SECONDS, *range(7200, int(most) + 3601, 3600))
    low, high = steps[bisect.bisect(steps, least) - 1], steps[bisect.bisect_left(steps, most)]
    return f"{time_words(low)} to {time_words(high)}" if low else f"under {time_words(high)}"
