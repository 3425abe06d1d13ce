"""The one thing that a user can do about a job that was not compiled."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import Queued
from .misses import FREEZE_OFF, RAISE_LIMIT, MissRecord

_WAIT = "Nothing to do: jobs are compiled once the build is done."
_PATCH = "Switch off what makes that patch, or leave it as it is: the picture is right."
_IDLE = "is built in the server while the queue is empty"
# By words in the miss's cause. The first that fits counts.
ADVICE = {
    "cannot be built here": "Install what it names, and restart.",
    "it is not tried again": "Switch background off for one job.",
    "was not built": "Run it again, which starts the build anew.",
    "is left to the next job": "Run it again. That job waits for the build.",
    "is built in pieces from the next job on": "Run it again, which starts the build of the pieces.",
    Queued.DONE: "Run it again.",
    Queued.UNMET: "Run it again, which builds it or says why not.",
    "had not finished": _WAIT,
    "is being built in the background": _WAIT,
    "too many builds are waiting": _WAIT,
    "frozen": FREEZE_OFF,
    "max_graphs": RAISE_LIMIT,
    "it is faster that way": "Nothing to do: it already runs the faster way.",
    "Another pack has compiled": "Remove one of the two compile nodes.",
    "a patch runs inside it": _PATCH,
    "a patch replaces it": _PATCH,
    "eval mode": "Put the model in eval mode.",
    "gradients are being recorded": "Call the model under torch.no_grad().",
}
_REPORT = "Copy a report, and send it to Shape Cache's bug tracker."


def advice_for(miss: MissRecord | None, reasons: Sequence[str], scope: str) -> str | None:
    """Without a miss, only the reasons can tell."""
    fitting = (ADVICE[words] for text in ([miss.cause] if miss else reasons) for words in ADVICE if words in text)
    found = next(fitting, _REPORT if miss else None)
    if found is _WAIT and any(_IDLE in reason for reason in reasons):
        return "Leave the queue empty until it is built."
    return "Set scope to blocks." if scope == "whole" and found in (_REPORT, _PATCH) else found
