"""The engine in ComfyUI, where a job is a queued prompt, with a run for each Compile node in it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths
from comfy_execution.utils import get_executing_context

from ...shape_cache.builds.builder import Builder
from ...shape_cache.builds.schedule import Schedule
from ...shape_cache.reporting.record import RunRecord
from ...shape_cache.runtime.engine import Engine, Job, Target
from ...shape_cache.runtime.run import Run
from ...shape_cache.store import Store, open_store, store_folder
from ...shape_cache.store.opening import COMFYUI_STORE
from .node_log import NodeLog
from .warm_log import WarmLog

log = logging.getLogger("shape_cache")


class Busy(Exception):
    """The running job uses the model."""


class Prompts(Engine):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(_open_store, Builder(schedule))
        self.nodes = NodeLog()
        self.warm_ups = WarmLog(self.caches)
        self._queue: Any = None
        self._published: list[tuple[dict[str, Any], RunRecord]] = []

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
                completed = bool(getattr(status, "completed", not (self.job and self.job.has_failed)))
                messages = dict(getattr(status, "messages", ()))
                if completed:
                    self._note_cached_nodes(messages)
                self.end(succeeded=completed, cancelled="execution_interrupted" in messages)
            except Exception:  # an error here would stop ComfyUI's only worker thread
                log.exception("Shape Cache could not record the end of a run")
            return task_done(*args, **kwargs)

        queue.task_done = end_job_first

    @property
    def busy(self) -> bool:
        """Whether ComfyUI has a job running or queued."""
        return bool(self._queue and self._queue.get_tasks_remaining())

    def joining(self, *, counts: bool = True, apart: bool = False) -> contextlib.AbstractContextManager[Job]:
        """A prompt's job begins with the first work that joins it."""
        context = get_executing_context()  # None in the threads of a multi-GPU sampler
        with self._lock:
            if context and not (self.job and self.job.origin.get("prompt_id") == context.prompt_id):
                self.end(succeeded=not (self.job and self.job.has_failed))  # a job of an executor that has no queue
                self.begin(prompt_id=context.prompt_id, workflow_id=self._workflow_id())
        return super().joining(counts=counts, apart=apart)

    def new_run(self, job: Job, target: Target) -> Run:
        run = super().new_run(job, target)
        self.nodes.ran(run.record, target.overruled)
        return run

    def end(self, *, succeeded: bool, cancelled: bool = False) -> list[RunRecord]:
        with self._lock:  # so that nothing is removed while its runs are stored
            records = super().end(succeeded=succeeded, cancelled=cancelled)
            published, self._published = self._published, []
        for shown, record in published:
            shown.update(record.to_json())
        return records

    def publish(self) -> list[dict[str, Any]]:
        """The records of this job's runs so far. When the job ends, these very dicts are brought up to date."""
        with self._lock:
            for run in self._runs():
                run.meter.read_clocks()
            records = [(run.record.to_json(), run.record) for run in self._runs()]
            self._published += records
        return [shown for shown, _ in records]

    @contextlib.contextmanager
    def keeping_idle(self, model_hash: str) -> Iterator[None]:
        """No run starts inside the `with` block. Raises Busy if the model has one under way."""
        with self._lock:
            if any(run.record.model_hash == model_hash for run in self._runs()):
                raise Busy
            yield

    def _runs(self) -> list[Run]:
        return list(self.job.runs.values()) if self.job else []

    def _workflow_id(self) -> str | None:
        """The front end sends its workflow with each prompt. Node ids mean something only within one."""
        for _, _, _, extra, *_ in list(getattr(self._queue, "currently_running", {}).values()):
            match extra:
                case {"extra_pnginfo": {"workflow": {"id": str(id)}}}:
                    return id[:64]
        return None

    def _note_cached_nodes(self, messages: dict[str, Any]) -> None:
        used = {id for target, _ in (self.job.runs if self.job else ()) for id in (target.node_id, *target.overruled)}
        cached = messages.get("execution_cached", {}).get("nodes", ())
        self.nodes.job_ended(self._workflow_id(), used, set(cached) - used)


def _open_store() -> Store:
    return open_store(store_folder(Path(folder_paths.get_user_directory()) / COMFYUI_STORE))
