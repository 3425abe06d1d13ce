"""Keeps attention out of the graph. Torch cannot trace xformers, Sage or Flash.

Each network has the chosen function under one global name. A graph calls whatever has that name when it runs, so
another backend, or an extension's own, costs no build.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from shape_cache.blocks.attention_calls import arguments_of, left_out, read
from shape_cache.blocks.host.options import Attend, Visit
from shape_cache.compiler import Substitute

_NAME = "attention_function"


def substitute(module: str, name: str, value: Any) -> Substitute | None:
    return Substitute(stand_in, calls_live=True) if name == _NAME and module.startswith("backend.nn.") else None


def stand_in(module: str, name: str, *args: Any, **kwargs: Any) -> Tensor:
    return left_out(module, args, kwargs)


def caller(target: str) -> Attend:
    module, written = read(target)
    arguments, network = arguments_of(written), sys.modules[module]

    def call(visit: Visit, tensors: list[Tensor]) -> Tensor:
        args, kwargs = arguments(visit.options, tensors)
        result: Tensor = getattr(network, _NAME)(*args, **kwargs)
        return result

    return call
