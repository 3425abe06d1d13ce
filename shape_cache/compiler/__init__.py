"""Tracing, building and running graphs. All use of torch's private API is in this package.

The path of a build: `trace` (Dynamo and its guards), `graph` (what was traced), `assumptions` (what
it needs of the sizes), `inductor` (code generation), `program` (the result, live or from a store),
`guards` and `binding` (how a call reaches it with no trace), `shortcut` (and with no twin).
"""

from .binding import Binding
from .frame import REJECTED, Frame
from .inductor import Tuning
from .inlining import Inline
from .opaque import Operation, Site
from .program import LateFailure, Program
from .trace import Built, Trace
from .versions import matmul_precision, unbacked_obstacle

__all__ = [
    "REJECTED",
    "Binding",
    "Built",
    "Frame",
    "Inline",
    "LateFailure",
    "Operation",
    "Program",
    "Site",
    "Trace",
    "Tuning",
    "matmul_precision",
    "unbacked_obstacle",
]
