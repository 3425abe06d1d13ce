"""Tracing, building and running graphs. All use of torch's private API is in this package.

A build starts in `trace`, and goes through `graph` and `codegen` to one of the `programs` and one of the `bindings`.
"""

from .bindings.binding import Binding
from .codegen.inductor import Tuning
from .dynamo import Substitute
from .frame import REJECTED, Frame
from .opaque import Operation, Site
from .programs.inlining import Inline
from .programs.program import LateFailure, Program
from .trace import Built, Trace
from .versions import unbacked_obstacle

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
    "Substitute",
    "Trace",
    "Tuning",
    "unbacked_obstacle",
]
