"""How Dynamo is set up for a trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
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
    from torch._dynamo import guards
    from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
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
        wrapped(guards, "profile_guard_manager", lambda *_: 0.0),  # it empties the processor's cache, for a log line
        tracing_alone(),
        batches.branching_on_sizes(),
        wrapped(InliningInstructionTranslator, "_load_global", functools.partial(_load_global, substitutes)),
        wrapped(InstructionTranslatorBase, "_load_attr", functools.partial(_load_attribute, substitutes)),
    ):
        yield


def _load_global(substitutes: Substitutes | None, load: Callable[..., None], tracer: Any, instruction: Any) -> None:
    found = _found(substitutes, tracer.f_globals, instruction.argval)
    if not (found and found.calls_live):
        load(tracer, instruction)
        if found:
            tracer.pop().realize()  # which guards it
    if found:
        _push(tracer, found, tracer.f_globals["__name__"], instruction.argval)


def _load_attribute(substitutes: Substitutes | None, load: Callable[..., None], tracer: Any, name: Any) -> None:
    """That of a Python module. Torch 2.9 passes the instruction for the name."""
    owner, text = tracer.stack[-1], getattr(name, "argval", name)
    module = vars(owner.realize()).get("value") if substitutes else None
    found = _found(substitutes, vars(module), text) if type(module) is ModuleType else None
    if not (found and found.calls_live):
        return load(tracer, name)
    tracer.pop()
    _push(tracer, found, vars(module)["__name__"], text)


def _found(substitutes: Substitutes | None, scope: dict[str, Any], name: str) -> Substitute | None:
    return substitutes(scope.get("__name__", ""), name, scope.get(name)) if substitutes else None


def _push(tracer: Any, substitute: Substitute, module: str, name: str) -> None:
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.base import VariableTracker
    from torch._dynamo.variables.functions import FunctoolsPartialVariable

    function, build = substitute.function, VariableTracker.build
    traced = build(tracer, function, AttrSource(tracer.import_source(function.__module__), function.__name__))
    tracer.push(FunctoolsPartialVariable(traced.realize(), [build(tracer, module), build(tracer, name)], {}))


def mark_channels_static(frame: Frame) -> None:
    """Layers fix a feature size by themselves, but a group norm first asks about it and the batch together."""
    widths = {part.num_channels for part in frame.block.modules() if isinstance(part, torch.nn.GroupNorm)}
    first = next(iter(frame.tensors.values()))
    if first.ndim > 3 and first.shape[1] in widths:
        torch._dynamo.mark_static(first, 1)
