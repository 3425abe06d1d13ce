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

from ..shape_cache.background.builder import Builder
from ..shape_cache.model import ModelCache
from ..shape_cache.report import Report
from ..shape_cache.run import Run, finish
from ..shape_cache.settings import Settings
from ..shape_cache.warm_list import Entry
from .node_log import NodeLog
from .origin import Origin

log = logging.getLogger("shape_cache")


class Busy(Exception):
    """The running job uses the model."""


@dataclass(frozen=True)
class Node:
    id: str | None
    model: ModelCache
    settings: Settings
    label: str | None
    overruled: tuple[str | None, ...] = ()  # the ids of the Compile nodes before it in the chain

    @classmethod
    def following(
        cls, earlier: Node | None, origin: Origin, patcher: Any, model: ModelCache, settings: Settings
    ) -> Node:
        if label := origin.label(patcher):
            model.labels.add(label)
        return cls(origin.node_id, model, settings, label, (*earlier.overruled, earlier.id) if earlier else ())

    def __deepcopy__(self, memo: Any) -> Node:
        """A multi-GPU copy of a model belongs to the same node."""
        return self


class Jobs:
    """ComfyUI runs one prompt at a time, so all open runs belong to one job."""

    def __init__(self, report: Report, nodes: NodeLog, builder: Builder) -> None:
        self._report, self._nodes, self._builder = report, nodes, builder
        self._queue: Any = None
        self._lock = threading.RLock()
        self._runs: dict[tuple[Node, bool], Run] = {}  # a warm-up has runs of its own
        self._entry: Entry | None = None
        self.warm_up: dict[str, Any] | None = None  # how far the one under way has come
        self._prompt_id: str | None = None
        self._published: list[tuple[dict[str, Any], Run]] = []
        self._failed = False
        self._depth = 0

    def follow(self, queue: Any) -> None:
        """Ends the job when the queue does.

        ComfyUI has no callback that tells how a prompt ended. This one comes before the prompt enters
        the history, so a client that sees it there finds the run counted, stored and logged.
        """
        self._queue, task_done = queue, queue.task_done

        @functools.wraps(task_done)
        def end_job_first(*args: Any, **kwargs: Any) -> Any:
            status = kwargs.get("status", args[2] if len(args) > 2 else None)
            try:
                completed = bool(getattr(status, "completed", not self._failed))
                if completed:
                    self._note_cached_nodes(dict(getattr(status, "messages", ())))
                self._end(succeeded=completed)
            except Exception:  # an error here would stop ComfyUI's only worker thread
                log.exception("Shape Cache could not record the end of a run")
            return task_done(*args, **kwargs)

        queue.task_done = end_job_first

    @property
    def busy(self) -> bool:
        """Whether ComfyUI has a job running or queued."""
        return bool(self._queue and self._queue.get_tasks_remaining())

    def run_of(self, node: Node) -> Run:
        context = get_executing_context()  # None in the threads of a multi-GPU sampler
        with self._lock:
            if context and context.prompt_id != self._prompt_id:
                self._end(succeeded=not self._failed)  # a job of an executor that has no queue
                self._prompt_id = context.prompt_id
            key = node, self._entry is not None
            if key not in self._runs:
                origin = {"prompt_id": self._prompt_id, "workflow_id": self._workflow_id(), "label": node.label}
                run = self._runs[key] = Run(
                    node.model, node.settings, self._builder, warming=key[1], node_id=node.id, **origin
                )
                self._report.add(run.record)
                self._nodes.ran(run.record, node.overruled)
                for id in node.overruled:
                    run.note(f"Compile node {id} was skipped: of those in a chain, the last one counts.")
            self._runs[key].favouring = bool(self._entry and self._entry.favourite)
            return self._runs[key]

    @contextlib.contextmanager
    def warming(self, entry: Entry, number: int, entries: int) -> Iterator[None]:
        """For all Compile nodes, since a ControlNet's comes in through the prompt."""
        prompt_id = getattr(get_executing_context(), "prompt_id", None)
        self._entry = entry
        self.warm_up = {"prompt_id": prompt_id, "entry": str(entry), "number": number, "entries": entries}
        try:
            yield
        finally:
            self._entry = self.warm_up = None

    def warm_up_runs(self) -> list[Run]:
        return [run for run in self._runs.values() if run.warming]

    def publish(self) -> list[dict[str, Any]]:
        """The records of this job's runs so far. When the job ends, these very dicts are brought up to date."""
        with self._lock:
            for run in self._runs.values():
                run.meter.read_clocks()
            records = [(run.record.to_json(), run) for run in self._runs.values()]
            self._published += records
        return [record for record, _ in records]

    @contextlib.contextmanager
    def keeping_idle(self, model_hash: str) -> Iterator[None]:
        """No run starts inside the `with` block. Raises Busy if the model has one under way."""
        with self._lock:
            if any(node.model.plan.model_hash == model_hash for node, _ in self._runs):
                raise Busy
            yield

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
            published, self._published = self._published, []
            finish(runs.values(), succeeded=succeeded)
        for record, run in published:
            record.update(run.record.to_json())

    def _workflow_id(self) -> str | None:
        """The front end sends its workflow with each prompt. Node ids mean something only within one."""
        for _, _, _, extra, *_ in list(getattr(self._queue, "currently_running", {}).values()):
            match extra:
                case {"extra_pnginfo": {"workflow": {"id": str(id)}}}:
                    return id[:64]
        return None

    def _note_cached_nodes(self, messages: dict[str, Any]) -> None:
        used = {id for node, _ in self._runs for id in (node.id, *node.overruled)}
        cached = messages.get("execution_cached", {}).get("nodes", ())
        self._nodes.served_from_cache(self._workflow_id(), set(cached) - used)
