"""Runs a model once for each entry of a warm-up list, and tells from what really ran which entries are covered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from .errors import Miss, summary
from .host import Host
from .run import Run
from .warm_list import Entry

Result = dict[str, Any]


def warm_entry(entry: Entry, call: Callable[[Entry], Any], runs: Callable[[], Sequence[Run]], host: Host) -> Result:
    """`runs` gives the warm-up's runs so far. An entry that the model cannot run does not stop the others."""

    def totals() -> list[int]:
        return [sum(getattr(run.record, name) for run in runs()) for name in ("compiled_calls", "eager_calls", "built")]

    before, reason = totals(), None
    for run in runs():
        run.last_miss = None
    try:
        call(entry)
    except Exception as error:
        if host.must_raise(error) and not host.is_out_of_memory(error):
            raise
        reason = str(error) if isinstance(error, Miss) else f"it failed ({summary(error)})"
        for run in runs():
            run.counts = False  # it may have built a part of the model only
    compiled, eager, built = (now - then for now, then in zip(totals(), before, strict=True))
    if eager:
        reason = reason or next(run.last_miss for run in runs() if run.last_miss)
    elif not compiled:
        reason = reason or "no block of a compiled model was called"
    return {"entry": str(entry), **asdict(entry), "covered": reason is None, "built": built, "reason": reason}
