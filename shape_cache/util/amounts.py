"""Sizes and counts, as people type and read them."""

from __future__ import annotations

import re

_PREFIXES = "kmgt"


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
