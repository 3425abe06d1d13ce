"""Runs a model once for an entry of a warm-up list, and tells from what really ran whether the entry is covered."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ..blocks.host import Process
from ..errors import Miss, summary
from ..warm_list import Entry
from .engine import Job
from .run import Run

Result = dict[str, Any]


def warm_entry(job: Job, entry: Entry, call: Callable[[Entry], Any], process: Process) -> Result:
    """An entry that the model cannot run does not stop the others."""

    def runs() -> list[Run]:
        return [run for run in job.runs.values() if run.warming]

    def totals() -> list[int]:
        return [sum(getattr(run.record, name) for run in runs()) for name in ("compiled_calls", "eager_calls", "built")]

    before, reason, job.entry = totals(), None, entry
    for run in runs():
        run.turn_to(entry)
    try:
        call(entry)
    except Exception as error:
        if process.must_raise(error) and not process.is_out_of_memory(error):
            raise
        reason = str(error) if isinstance(error, Miss) else f"it failed ({summary(error)})"
        for run in runs():
            run.counts = False  # it may have built a part of the model only
    finally:
        job.entry = None
    compiled, eager, built = (now - then for now, then in zip(totals(), before, strict=True))
    if eager:
        reason = reason or next(run.misses.last for run in runs() if run.misses.last)
    elif not compiled:
        reason = reason or "no block of a compiled model was called"
    return {"entry": str(entry), **asdict(entry), "covered": reason is None, "built": built, "reason": reason}
