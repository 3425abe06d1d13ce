"""Torch's and the compiler's errors, as the reason for a miss."""

from __future__ import annotations

import traceback

from ..errors import Miss, summary
from .graph import inspection


def cause_of(error: Exception) -> Exception:
    """The error inside Dynamo's and Inductor's wrappers."""
    inner = getattr(error, "inner_exception", None)
    return error if inner is None else cause_of(inner)


def with_its_line(error: Exception) -> str:
    """A compiler's error says only that it is one. The cause is in its output."""
    lines = str(getattr(error, "output", None) or "").strip().splitlines()
    line = next((line for line in lines if "error" in line.lower()), lines[0] if lines else None)
    return f"{summary(error)}: {line.strip()[-240:]}" if line else summary(error)


def trace_failure(error: Exception) -> Miss:
    stack = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
    where = inspection.source_line(stack)
    cause = (
        "it branches on a value that the graph does not know"
        if "data-dependent" in str(error).lower()
        else summary(error)
    )
    return inspection.refusal(f"torch cannot trace it as one graph ({cause}{f', at {where}' if where else ''})", stack)
