"""What a host's process does around a model: cancel, memory, and what a build depends on. A worker gets this part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ...compiler import Substitute, Tuning

_is_unrecorded = ContextVar("unrecorded", default=False)


class Process:
    #: Whether a model may write to a tensor that it is called with, so that a second attempt needs a copy.
    may_write_inputs = True
    #: Raises the host's cancel if the user has asked for it. With it, a job does not wait for the end of a build.
    check_cancel: Callable[[], None] | None = None

    def ingredients(self) -> dict[str, str]:
        """The versions that its buckets depend on."""
        return {}

    def tuning(self, device: torch.device) -> Tuning:
        return Tuning()

    def substitute(self, module: str, name: str, value: Any) -> Substitute | None:
        """For a global that traced code reads."""
        return None

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
        """A function, and its arguments, that a build worker calls before it imports any of the host's models."""
        return None

    def paused_recording(self) -> contextlib.AbstractContextManager[Any]:
        """For a host that records a model call's allocations. It is never entered twice."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Around work that later calls do not repeat: builds, restores, tuning and checks."""
        with contextlib.nullcontext() if _is_unrecorded.get() else self.paused_recording():
            token = _is_unrecorded.set(True)
            try:
                yield
            finally:
                _is_unrecorded.reset(token)

    def after_failed_call(self) -> None:
        """Clears up after a model call that has raised, and is about to be made again."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, (torch.OutOfMemoryError, MemoryError))

    def must_raise(self, error: Exception) -> bool:
        """Whether an error belongs to the host (cancel, out of memory), so that no eager retry may hide it."""
        return self.is_out_of_memory(error)
