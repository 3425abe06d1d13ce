"""Groups the work of a job into runs: one for each Compile node in a queued prompt."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from comfy_execution.utils import get_executing_context

from ..shape_cache.model import ModelCache
from ..shape_cache.report import Report, RunRecord
from ..shape_cache.run import Run, finish
from ..shape_cache.settings import Settings

log = logging.getLogger("shape_cache")


@dataclass(frozen=True)
class Node:
    id: str | None
    model: ModelCache
    settings: Settings
    overruled: tuple[str | None, ...] = ()  # the ids of the Compile nodes before it in the chain

    @classmethod
    def following(cls, earlier: Node | None, id: str | None, model: ModelCache, settings: Settings) -> Node:
        return cls(id, model, settings, (*earlier.overruled, earlier.id) if earlier else ())

    def __deepcopy__(self, memo: Any) -> Node:
        """A multi-GPU copy of a model belongs to the same node."""
        return self


class Jobs:
    """ComfyUI runs one prompt at a time, so all open runs belong to one job."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._lock = threading.RLock()
        self._runs: dict[Node, Run] = {}
        self._prompt_id: str | None = None
        self._failed = False
        self._depth = 0

    def follow(self, queue: Any) -> None:
        """Ends the job when the queue does.

        ComfyUI has no callback that tells how a prompt ended. This one comes before the prompt enters
        the history, so a client that sees it there finds the run counted, stored and logged.
        """
        task_done = queue.task_done

        @functools.wraps(task_done)
        def end_job_first(*args: Any, **kwargs: Any) -> Any:
            status = kwargs.get("status", args[2] if len(args) > 2 else None)
            try:
                self._end(succeeded=bool(getattr(status, "completed", not self._failed)))
            except Exception:  # an error here would stop ComfyUI's only worker thread
                log.exception("Shape Cache could not record the end of a run")
            return task_done(*args, **kwargs)

        queue.task_done = end_job_first

    def run_of(self, node: Node) -> Run:
        context = get_executing_context()  # None in the threads of a multi-GPU sampler
        with self._lock:
            if context and context.prompt_id != self._prompt_id:
                self._end(succeeded=not self._failed)  # a job of an executor that has no queue
                self._prompt_id = context.prompt_id
            if node not in self._runs:
                record = RunRecord(node.model.plan.model_hash, self._prompt_id, node.id)
                self._report.add(record)
                self._runs[node] = Run(node.model, node.settings, record)
                for id in node.overruled:
                    self._runs[node].note(f"Compile node {id} was skipped: of those in a chain, the last one counts.")
            return self._runs[node]

    @contextlib.contextmanager
    def working(self, node: Node) -> Iterator[Run]:
        """A sampler pass, a ControlNet call, a decode or an encode. Outside a prompt the outermost is the whole job."""
        with self._lock:
            run = self.run_of(node)
            self._depth += 1
        try:
            yield run
        except BaseException:
            self._failed = True
            raise
        finally:
            with self._lock:
                self._depth -= 1
                if self._prompt_id is None and not self._depth:
                    self._end(succeeded=not self._failed)

    def _end(self, *, succeeded: bool) -> None:
        with self._lock:
            runs, self._runs, self._prompt_id, self._failed = self._runs, {}, None, False
        finish(runs.values(), succeeded=succeeded)
