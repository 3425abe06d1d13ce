"""How Dynamo is set up for a trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..settings import Policy
from . import batches
from .frame import Frame
from .isolation import tracing_alone, wrapped
from .versions import patched


class Substitute(NamedTuple):
    """Is traced in the place of a host's function. It gets that one's module and name, and then its arguments."""

    function: Callable[..., Any]
    calls_live: bool = False  # whatever has that name by then. Else the trace holds only for the function that has it


Substitutes = Callable[[str, str, Any], Substitute | None]  # by the module, the name and the value of a global


@contextlib.contextmanager
def set_up(policy: Policy, substitutes: Substitutes | None) -> Iterator[None]:
    from torch._dynamo.symbolic_convert import InliningInstructionTranslator
    from torch.fx.experimental import _config as shape_config

    with (
        patched(
            torch._dynamo.config,
            specialize_float=True,
            automatic_dynamic_shapes=False,
            suppress_errors=False,
            # Short cuts of Dynamo's that would miss a hook added, a weight converted or a default changed later.
            skip_guards_on_constant_func_defaults=False,
            skip_nnmodule_hook_guards=False,
            skip_tensor_guards_with_matching_dict_tags=False,
        ),
        patched(shape_config, use_duck_shape=policy.duck_shape, backed_size_oblivious=policy.size_oblivious),
        tracing_alone(),
        batches.branching_on_sizes(),
        wrapped(InliningInstructionTranslator, "_load_global", functools.partial(_load_global, substitutes)),
    ):
        yield


def _load_global(substitutes: Substitutes | None, load: Callable[..., None], tracer: Any, instruction: Any) -> None:
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.base import VariableTracker
    from torch._dynamo.variables.functions import FunctoolsPartialVariable

    place = tracer.f_globals.get("__name__", ""), instruction.argval
    found = substitutes(*place, tracer.f_globals.get(place[1])) if substitutes else None
    if found is None:
        return load(tracer, instruction)
    if not found.calls_live:
        load(tracer, instruction)
        tracer.pop().realize()  # which guards it
    source = AttrSource(tracer.import_source(found.function.__module__), found.function.__name__)
    names = [VariableTracker.build(tracer, name) for name in place]
    tracer.push(FunctoolsPartialVariable(VariableTracker.build(tracer, found.function, source).realize(), names, {}))


def mark_channels_static(frame: Frame) -> None:
    """Layers fix a feature size by themselves, but a group norm first asks about it and the batch together."""
    widths = {part.num_channels for part in frame.block.modules() if isinstance(part, torch.nn.GroupNorm)}
    first = next(iter(frame.tensors.values()))
    if first.ndim > 3 and first.shape[1] in widths:
        torch._dynamo.mark_static(first, 1)
