"""The engine behind every host. A host says when a job begins and ends, and makes its model calls through this."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ..blocks.host import Host
from ..builds.builder import Builder
from ..builds.schedule import Schedule
from ..cache.caches import Caches
from ..cache.model import ModelCache
from ..compiler.environment import Ambient
from ..reporting.catalogue import Catalogue
from ..reporting.meter import CallKind
from ..reporting.record import RunRecord
from ..settings import Settings
from ..store import Store
from ..warm_list import Entry
from .fitting import run_model
from .run import Run
from .unpacking import unpacked_as_host_does

KEPT_RUNS = 200
script_builder = Builder(Schedule())  # one worker for a whole process whose host has no schedule of its own


@dataclass(frozen=True)
class Target:
    """A compiled model as a host has asked for it. Equal ones share a run, as two denoisers of one architecture do."""

    model: ModelCache
    label: str | None = field(compare=False)  # the name of its file
    settings: Settings | None = None  # else those of the job
    node_id: str | None = None
    overruled: tuple[str | None, ...] = ()  # the ids of the Compile nodes before it in a chain

    def __deepcopy__(self, memo: Any) -> Target:
        """A multi-GPU copy of a model belongs to the same node."""
        return self


@dataclass
class Job:
    settings: Settings
    origin: dict[str, Any]  # the fields of its records that only the host knows
    outer: Job | None  # which goes on after it
    counts: bool = True  # towards `warmup_runs`
    ends_itself: bool = False  # when the work that began it ends
    has_failed: bool = False
    is_cancelled: bool = False
    depth: int = 0  # of the work that has joined it
    entry: Entry | None = None  # of the warm-up under way
    runs: dict[tuple[Target, bool], Run] = field(default_factory=dict)  # a warm-up has runs of its own


class Engine:
    def __init__(self, store: Callable[[], Store], builder: Builder | None = None, *, per_thread: bool = False) -> None:
        """With `per_thread` each thread has a job of its own. Else all work belongs to the one that is under way."""
        self.caches, self.builder = Caches(store), builder or script_builder
        self.settings = Settings()  # of the jobs that begin from now on
        self._records: deque[RunRecord] = deque(maxlen=KEPT_RUNS)
        self._lock = threading.RLock()
        self._own_job: ContextVar[Job | None] | None = ContextVar("job", default=None) if per_thread else None
        self._shared_job: Job | None = None

    @property
    def job(self) -> Job | None:
        return self._own_job.get() if self._own_job else self._shared_job

    @job.setter
    def job(self, job: Job | None) -> None:
        if self._own_job:
            self._own_job.set(job)
        else:
            self._shared_job = job

    def begin(self, **origin: Any) -> Job:
        job = self.job = Job(self.settings, origin, self.job)
        return job

    def model_call(
        self,
        target: Target,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        kind: CallKind,
        routed: Callable[[Run], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> Any:
        """One step of a denoiser, one ControlNet call or one decode. Under `routed` its blocks lead to `dispatch`."""
        with self.joining() as job:
            run = self.run_of(job, target)
            with routed(run), run.meter.model_call(kind) as step:
                return run_model(run, step, model, args, kwargs)

    def end(self, *, succeeded: bool, cancelled: bool = False) -> list[RunRecord]:
        """The records of the job under way, if there is one."""
        with self._lock:
            job = self.job
            if job is None:
                return []
            self.job = job.outer
        counted: set[Hashable] = set()
        for run in sorted(job.runs.values(), key=lambda run: not run.has_queued):  # so it counts when its builds end
            run.counts &= job.counts
            run.record.cancelled = not succeeded and (cancelled or job.is_cancelled)
            run.end(succeeded=succeeded, counted=counted)
        return [run.record for run in job.runs.values()]

    def joining(self, *, counts: bool = True, apart: bool = False) -> contextlib.AbstractContextManager[Job]:
        """The job under way. If there is none, or with `apart`, the `with` block is a job, which `counts` or not."""
        return self._joining(counts, apart)

    @contextlib.contextmanager
    def _joining(self, counts: bool, apart: bool) -> Iterator[Job]:
        with self._lock:
            job = None if apart else self.job
            if job is None:
                job = self.begin()
                job.counts, job.ends_itself = counts, True
            job.depth += 1
        try:
            yield job
        except BaseException as error:
            job.is_cancelled |= isinstance(error, KeyboardInterrupt)
            job.has_failed |= job.depth == 1  # else what is around it may go on
            raise
        finally:
            with self._lock:
                job.depth -= 1
                is_over = job.ends_itself and not job.depth
            if is_over and self.job is job:
                self.end(succeeded=not job.has_failed)

    def run_of(self, job: Job, target: Target) -> Run:
        key = target, job.entry is not None
        if key not in job.runs:
            with self._lock:
                job.runs[key] = job.runs.get(key) or self.new_run(job, target)
        return job.runs[key]

    def new_run(self, job: Job, target: Target) -> Run:
        plan, about = target.model.plan, {"label": target.label, "node_id": target.node_id, **job.origin}
        settings = target.settings or job.settings
        record = RunRecord(plan.model_hash, plan.model_name, settings, chosen_share=plan.share, **about)
        for id in target.overruled:
            record.note(f"Compile node {id} was skipped: of those in a chain, the last one counts.")
        self._records.append(record)
        run = Run(target.model, record, self.builder, unpacked_as_host_does, warming=job.entry is not None)
        if job.entry:
            run.turn_to(job.entry)
        return run

    def records(self) -> list[RunRecord]:
        """The latest, oldest first."""
        return list(self._records.copy())

    def status(self) -> dict[str, Any]:
        """As the status route and `handle.report()` give it."""
        return {
            "models": [model.describe() for model in self.caches.all()],
            "runs": [record.to_json() for record in self.records()],
            "background": self.builder.to_json(),
            "store": self.caches.store.status(),
        }

    def catalogue(self, devices: Iterable[torch.device], host: Host | None = None) -> Catalogue:
        machines = [Ambient.now(device).machine() | (host.ingredients() if host else {}) for device in devices]
        return Catalogue(self.caches.store, self.caches.all(), machines)
