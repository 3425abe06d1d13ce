"""One Dynamo trace of a block, with all its guards, and with a socket where the program goes.

A trace answers "would this call record that graph?". It is kept apart from the program, so that one
bucket can serve several traces, and a stored bucket can be plugged in with no code generation.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import re
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import fx

from ..buckets.coverage import Coverage, Shapes
from ..buckets.trie import Step
from ..errors import BuildFailed, Miss, summary
from ..settings import Policy
from . import batches, dynamo
from .bindings.binding import Binding
from .bindings.checklist import Checklist
from .bindings.guards import Guards, result_form
from .codegen import inductor
from .failures import cause_of, trace_failure, with_its_line
from .frame import REJECTED, Frame, Runner
from .graph import inspection
from .graph.assumptions import Assumptions
from .graph.custom_ops import packages_of
from .graph.effects import Overwrites, check_no_python_effects
from .graph.numbers import Numbers, numbers_tensor
from .isolation import checkpoint
from .opaque import zeros
from .programs.program import LateFailure, Program
from .rewrites import KeepSizesSymbolic
from .scratch import own_inductor_folder

log = logging.getLogger("shape_cache")

_REWRITE = False  # each trace has its own copy of the globals that `_entry` reads
_TIES: tuple[batches.Tie, ...] = ()
_program: ContextVar[Runner | None] = ContextVar("program", default=None)
_tracing = threading.RLock()  # torch's settings are process-wide in some versions
_serial = itertools.count()


class _Accepted(Exception):
    """The guards passed, and no program was plugged in. Its arguments are the graph's inputs."""


def _entry(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Where the guards fail, Dynamo's run-only mode runs this as plain Python.
    if not torch.compiler.is_dynamo_compiling():
        return REJECTED
    for (kind, key), factor, (batch_kind, batch_key) in _TIES:
        given: Any = args, kwargs
        torch._check(given[kind][key].size(0) == factor * given[batch_kind][batch_key].size(0))
    if _REWRITE:
        with KeepSizesSymbolic():
            return block.forward(*args, **kwargs)
    return block.forward(*args, **kwargs)


@dataclass
class Built:
    program: Program
    coverage: Coverage


class Trace:
    digest: str
    steps: list[Step]
    packages: list[str]  # of its custom ops; known after a build
    overwrites: Overwrites
    numbers: tuple[float, ...]  # that its program takes as an input

    def __init__(
        self,
        policy: Policy,
        scratch: str | None,
        made_for: str | None = None,
        tuning: inductor.Tuning | None = None,
        *,
        is_block: bool = True,
        if_fixed: Miss | None = None,
        substitutes: dynamo.Substitutes | None = None,
    ) -> None:
        """`if_fixed` is raised where the graph would serve only one first size, other than 1."""
        self._if_fixed, self._substitutes = if_fixed, substitutes
        self._is_block = is_block  # else it has no number that anyone tunes
        self._policy, self._scratch, self._tuning = policy, scratch, tuning or inductor.Tuning()
        self._guards: Guards | None = None
        self._is_bindable = False
        self._checklist: Checklist | None = None
        self.binding: Binding | None = None
        # Dynamo keeps its cache on the code object and its helpers in the globals. With both its own,
        # a trace meets no recompile limit, shares nothing, and is freed whole.
        code = _entry.__code__.replace(co_name=f"region_{next(_serial)}")
        self._function = FunctionType(code, {**globals()})
        self._lookup = torch._dynamo.run(self._function)
        self.made_for = made_for  # the id of the bucket at whose sizes it was traced

    def record(self, frame: Frame, shapes: Shapes, unbacked: list[str], *, build: bool) -> Built | None:
        """Traces the frame without running it. Raises Miss, or BuildFailed, after which the guards still work."""
        inspection.check_guardable(frame)
        with _tracing, own_inductor_folder() if build else contextlib.nullcontext():
            built, inputs = self._record(frame, shapes, unbacked, build)
            return built and self._tried(built, inputs, frame.device)

    def _tried(self, built: Built, inputs: Sequence[Any], device: torch.device) -> Built:
        """Runs the kernels once, with zeros from whatever they call. That is when Triton's are tuned."""
        checkpoint()
        program = built.program.with_numbers(numbers_tensor(self.numbers, device))
        operations = [zeros(site) for site in program.sites]
        given = [item.clone() if index in self.overwrites.inputs else item for index, item in enumerate(inputs)]
        try:
            with torch.no_grad():
                program(given, operations, operations, None)
        except Exception as error:
            cause = LateFailure.cause_of(error)
            if isinstance(cause, (torch.OutOfMemoryError, MemoryError)):
                raise cause from None
            raise BuildFailed(f"its build failed when it ran ({summary(cause)})") from None
        with contextlib.suppress(Exception):  # storing it will meet that again, and report it
            program.blobs()
        return built

    def _record(
        self, frame: Frame, shapes: Shapes, unbacked: list[str], build: bool
    ) -> tuple[Built | None, Sequence[Any]]:
        outcome: list[Built | BuildFailed | None] = []
        given: Sequence[Any] = ()

        def inspect(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
            """A refusal ends the trace here, or Dynamo would run the block's bytecode up to the graph."""
            outcome.append(self._inspect(graph, inputs, frame, shapes, unbacked, build))

        makes_positions = self._policy.scope == "whole" or (frame.is_piece and any(":" not in it for it in frame.sizes))
        rewrite, ties = self._policy.dynamic and makes_positions, batches.mark(frame, unbacked)
        self._function.__globals__.update(_REWRITE=rewrite, _TIES=ties)
        dynamo.mark_channels_static(frame)
        backend = _Backend(inspect)
        try:
            with dynamo.set_up(self._policy, self._substitutes):
                compiled = torch.compile(self._function, backend=backend, fullgraph=True, dynamic=self._policy.dynamic)
                try:
                    if self._call(compiled, frame, None) is REJECTED:
                        raise Miss("torch.compile is switched off in this process")
                except _Accepted as accepted:
                    given = accepted.args
        except Exception as error:
            if isinstance(cause_of(error), torch.OutOfMemoryError):
                raise cause_of(error) from None
            log.debug("Tracing failed", exc_info=True)
            cause = cause_of(error)
            raise (copy.copy(cause) if isinstance(cause, Miss) else trace_failure(error)) from None
        finally:
            backend.inspect = None  # Dynamo keeps the backend, which must not keep the model
        if not outcome:
            raise Miss("it computes nothing that Inductor could compile")
        backend.overwrites = self.overwrites
        guards, self._guards = self._guards, None
        self._checklist = guards.checklist(frame, self._function) if guards else None
        self.binding = self._binding(guards, frame, shapes, backend) if guards and self._is_bindable else None
        if isinstance(built := outcome.pop(), BuildFailed):
            raise built
        return built, given

    def run(self, frame: Frame, program: Runner) -> Any:
        """The block's result, or REJECTED, in which case nothing has run."""
        return self._call(self._lookup, frame, program)

    def accepts(self, frame: Frame) -> bool:
        """By its guards alone: no code of the block runs."""
        if self._checklist and self._checklist.read([frame.block, frame.args, frame.kwargs]) is None:
            return False
        with torch.no_grad():
            return any(entry.guard_manager.check(frame.locals()) for entry in self._cache_entries())

    def objection(self, frame: Frame) -> str | None:
        """The attribute or argument whose guard turns this frame away, if it has a plain name."""
        for entry in self._cache_entries():
            with torch.no_grad():
                failed = entry.guard_manager.check_verbose(frame.locals())
            for guard in failed.verbose_code_parts:
                if found := re.search(r"""(?:L\[')?\bblock(?:'\])?((?:\.\w+|\['\w+'\])+)""", guard.partition("#")[0]):
                    return inspection.readable("block" + re.sub(r"\['(\w+)'\]", r".\1", found[1]))
        return None

    @property
    def alive(self) -> bool:
        """False once other code has called `torch._dynamo.reset()`."""
        return bool(self._cache_entries())

    def _binding(self, guards: Guards, frame: Frame, shapes: Shapes, backend: _Backend) -> Binding | None:
        """Only Dynamo's bytecode knows how the result is put together, so it is given marked outputs."""
        backend.marked = [torch.empty(0) for _ in range(backend.outputs)]
        try:
            form = result_form(self._call(self._lookup, frame, None), backend.marked, frame)
            return guards.binding(frame, shapes, self._function, form, self.overwrites, self.numbers)
        except Exception:
            log.debug("The bucket has no binding, so a restore will trace it", exc_info=True)
            return None
        finally:
            backend.marked = None

    def _cache_entries(self) -> list[Any]:
        return list(torch._dynamo.eval_frame._debug_get_cache_entry_list(self._function.__code__))

    def _call(self, function: Callable[..., Any], frame: Frame, program: Runner | None) -> Any:
        token = _program.set(program)
        try:
            with torch.no_grad():
                return function(frame.block, frame.args, frame.kwargs)
        finally:
            _program.reset(token)

    def _inspect(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        frame: Frame,
        shapes: Shapes,
        unbacked: list[str],
        build: bool,
    ) -> Built | BuildFailed | None:
        inspection.check_supported(graph, frame)
        if frame.is_piece:
            inspection.check_no_views_of_inputs(graph)
        check_no_python_effects(frame, self._scratch)
        self.overwrites = Overwrites.of(graph, frame)
        numbers = Numbers.of(graph, frame.device) if self._is_block else Numbers()
        assumptions = Assumptions(graph, frame, numbers.without_settings(shapes))
        self.digest, self.numbers = inspection.graph_digest(graph, frame, numbers.places), tuple(numbers.values)
        self.steps = inspection.steps(graph)
        traced = assumptions.coverage(unbacked)
        first = shapes.sizes.get(shapes.batch or "")
        if self._if_fixed and first != 1 and ["==", shapes.batch, first] in traced.conditions:
            raise self._if_fixed
        self._guards, self._is_bindable = Guards(graph, traced.conditions), assumptions.complete
        if not build:
            return None
        if differences := traced.differences(shapes):
            raise Miss(f"its graph would not serve this very call ({differences[0]})")
        self.packages = packages_of(graph)
        try:
            self.overwrites.defer(graph)
            assumptions.update_asserts()
            with numbers.as_input(graph, frame.device) as more, batches.building():
                settings = self._policy.mode, self._tuning, [*self.overwrites.inputs]
                program = inductor.build(graph, [*inputs, *more], *settings, unbacked=bool(unbacked))
            coverage = assumptions.coverage(unbacked)
            self._is_bindable = assumptions.complete
            return Built(program, coverage)
        except Exception as error:
            if isinstance(cause_of(error), torch.OutOfMemoryError):  # while tuning; the next job may have room
                raise
            checkpoint()
            log.debug("Building failed", exc_info=True)
            cause = cause_of(error)
            self._is_bindable = False
            return BuildFailed(str(cause) if isinstance(cause, Miss) else f"its build failed ({with_its_line(cause)})")


class _Backend:
    def __init__(self, inspect: Callable[[fx.GraphModule, Sequence[Any]], None]) -> None:
        self.inspect: Callable[[fx.GraphModule, Sequence[Any]], None] | None = inspect
        self.overwrites = Overwrites({}, {})
        self.outputs = 0
        self.marked: list[torch.Tensor] | None = None  # given in the place of the outputs

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        if self.inspect:
            self.inspect(graph, inputs)

        def socket(*inputs: Any) -> Any:
            if self.marked is not None:
                return self.marked
            program = _program.get()
            if program is None:
                raise _Accepted(*inputs)
            return self.overwrites.apply(inputs, program(inputs))

        return socket
