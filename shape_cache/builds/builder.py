"""The queue of background builds. One thread feeds one worker, and both end when there is nothing to build."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from typing import Any

import torch

from ..cache.region import Region
from ..compiler.isolation import GivenUp
from ..doctor.findings import warn_once
from ..errors import summary
from .decision import Where, decide
from .producing import Product
from .request import Request
from .schedule import Schedule
from .work import Setback
from .worker import Lost, Unwelcome, Worker

log = logging.getLogger("shape_cache")

IDLE_SECONDS = 20.0
_MOST_REQUESTS = 4096  # each is some tens of kilobytes
_PAUSE_SECONDS = 0.5
_MOST_REFUSALS = 600  # five minutes


def _has_script_ended() -> bool:
    return not threading.main_thread().is_alive()


def _has_script_failed() -> bool:
    """Ctrl+C is among the causes. A prompt sets that value too, and has `ps1`."""
    return _has_script_ended() and hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _most_gainful(requests: deque[Request]) -> Request:
    """Of the oldest run's. A bucket saves passes over its blocks' arguments, so it gains by their bytes in a step."""
    own = [request for request in requests if request.batch is requests[0].batch]
    gains: Counter[Region] = Counter()
    for request in own:
        gains[request.region] += request.sketch.argument_bytes
    return max(own, key=lambda request: gains[request.region])


class Builder:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._changed = threading.Condition()
        self._for_worker: deque[Request] = deque()  # one stays in its queue while it is worked on
        self._for_host: deque[Request] = deque()
        self._started: dict[Request, float] = {}
        self._asked_at = 0.0
        self._is_running = False
        self._has_said_why = False  # the process has not ended
        self._worker: Worker | None = None
        self._on_gpu = False  # then the worker has a context there, and must not linger

    @property
    def is_full(self) -> bool:
        return len(self._for_worker) + len(self._for_host) >= _MOST_REQUESTS

    def is_asked_for(self, region: Region, signature: Hashable) -> bool:
        waiting = (*self._for_worker.copy(), *self._for_host.copy())
        return any(request.region is region and request.signature == signature for request in waiting)

    def submit(self, request: Request) -> None:
        request.model.ledger.change(request.batch, open=1)
        with self._changed:
            self._for_worker.append(request)
            self._asked_at = time.monotonic()
            self._changed.notify_all()
            if not self._is_running:
                self._is_running = True
                threading.Thread(
                    target=self._feed, name="Shape Cache builder", daemon=not self.schedule.keeps_process_alive
                ).start()

    def idle_work(self) -> Callable[[], None] | None:
        """What does one build that no worker can, if there is one. A build that is given up stays first in line."""
        request = next(iter(self._for_host.copy()), None)
        if request is None:
            return None
        self.schedule.free(request.order.ambient.device, request.needed_bytes)
        return functools.partial(self._settle, request)

    def _settle(self, request: Request) -> None:
        if request not in self._for_host:  # an attempt that was given up has ended after all
            return
        try:
            if not request.is_needless():
                self._started[request] = time.monotonic()
                request.settle_here()
        except GivenUp:
            self._started.pop(request, None)
            raise
        except Exception as error:
            self._lose(request, f"its build in the idle server failed ({summary(error)})")
        self._leave(self._for_host, request, open=-1)

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._for_worker or self._for_host), timeout)

    def to_json(self) -> list[dict[str, Any]]:
        """One entry for each model and policy that has builds under way or waiting."""
        with self._changed:
            waiting = [("worker", item) for item in self._for_worker] + [("server", item) for item in self._for_host]
        entries = {}
        for where, request in sorted(waiting, key=lambda pair: pair[1] not in self._started):
            if request.model not in entries:
                plan, started = request.model.plan, self._started.get(request)
                left = {item.region.name for _, item in waiting if item.model is request.model}
                regions, seconds = max(len(plan.regions), len(left)), time.monotonic() - started if started else 0
                more = len(left) - 1
                entries[request.model] = {
                    **{"model_hash": plan.model_hash, "policy": asdict(request.model.policy), "where": where},
                    **{"region": request.region.name, "regions": regions},
                    "number": regions - len(left) + 1,
                    "seconds": started and round(seconds, 1),
                    **request.model.forecast.to_json(seconds, certain=more, possible=more, has_started=bool(started)),
                    "pid": worker.pid if where == "worker" and (worker := self._worker) else None,
                }
        return list(entries.values())

    def _feed(self) -> None:
        while True:
            if not self._for_worker:
                self.schedule.reserve(torch.device("cpu"), 0)
            with self._changed:
                end = time.monotonic() + (0 if self._on_gpu else IDLE_SECONDS)
                while not (self._for_worker or _has_script_ended()) and time.monotonic() < end:
                    self._changed.wait(0.1)
                if not self._for_worker or _has_script_failed():
                    self._dismiss_worker()
                    self._is_running = False
                    return
                while not (self._for_worker[0].batch.closed or _has_script_ended()) and self._is_still_asked():
                    self._changed.wait(0.1)
                request = _most_gainful(self._for_worker)
            try:
                goes_to_host = self._attend(request)
            except Unwelcome:
                self._dismiss_worker()
                self._started.pop(request, None)
                request.refusals += 1
                self.schedule.reserve(request.order.ambient.device, request.needed_bytes)
                time.sleep(_PAUSE_SECONDS)
                continue
            except Exception as error:
                self._dismiss_worker()
                self._lose(request, str(error) if isinstance(error, Lost) else f"no worker ran ({summary(error)})")
                goes_to_host = False
            if goes_to_host:
                self._for_host.append(request)
            self._leave(self._for_worker, request, open=goes_to_host - 1)
            if goes_to_host:
                self.schedule.wake()
            del request

    def _is_still_asked(self) -> bool:
        """A step asks block by block, and which to build first shows only when it has ended."""
        return time.monotonic() < self._asked_at + _PAUSE_SECONDS

    def _attend(self, request: Request) -> bool:
        """Whether the host has to see to it."""
        region, device, has_idle_time = request.region, request.order.ambient.device, self.schedule.has_idle_time
        if request.is_needless():
            return False
        situation = request.situation(has_idle_time)
        if request.refusals > (0 if _has_script_ended() else _MOST_REFUSALS) and not has_idle_time:
            situation = replace(situation, no_worker_because=f"{device} has no room for a worker")
        where, why, _ = decide(region.state, situation)
        if where is Where.NOW:
            request.leave_to_job(why)
        if where in (Where.NOW, Where.REFUSE):
            request.batch.is_unmet = True
            return False
        if has_idle_time and any(delivery.binding is None for delivery in request.answers()):
            return True  # only a trace can tell whether that bucket serves it
        if where is Where.IDLE:
            request.batch.note(f"{region.name} is built in the server while the queue is empty: {why}.")
            return True
        answer = self._ask_worker(request)
        if isinstance(answer, Product):
            if request.take(answer):
                region.state.losses = []
                return has_idle_time and bool(answer.header) and not request.is_needless()
            answer = Setback("unlike", "a worker's code or settings differ from this process's")
        if answer.kind == "memory" and device.type == "cpu":
            raise Lost(answer.reason)
        if answer.kind == "machine":
            region.state.obstacle = answer.reason
            warn_once(answer.reason)
            request.batch.fail(f"{region.name} cannot be built here: {answer.reason}")
        else:  # on a full GPU the host itself needs no second context
            region.state.no_worker_because = answer.reason
        return self._attend(request)  # which now decides otherwise

    def _ask_worker(self, request: Request) -> Product | Setback:
        device = request.order.ambient.device
        if not self.schedule.has_room(device, request.needed_bytes):
            raise Unwelcome
        if not (self._worker and self._worker.alive):
            self._dismiss_worker()
            self._worker = Worker(request.order.process)
        self._on_gpu = device.type != "cpu"
        self._started[request] = time.monotonic()
        graphs = {delivery.header.graph for delivery in request.answers()}
        task = request.order, replace(request.sketch, near={}), graphs
        return self._worker.build(task, lambda: self._may_go_on(request))

    def _may_go_on(self, request: Request) -> bool:
        if request.is_void or _has_script_failed():
            return False
        if _has_script_ended() and self.schedule.keeps_process_alive and not self._has_said_why:
            self._has_said_why = True
            log.warning("Shape Cache is finishing its builds, so that the next run is compiled. Ctrl+C skips them.")
        return self.schedule.has_room(request.order.ambient.device, 2**29)  # it has what it needs, but for a reserve

    def _lose(self, request: Request, reason: str) -> None:
        """The run's other requests for the region go too, and it does not count, so that the next one asks again."""
        request.region.state.losses = [*request.region.state.losses, reason]
        request.batch.failed.add(request.region.name)
        request.batch.fail(f"{request.region.name} was not built: {reason}")
        log.warning("Shape Cache did not build %s: %s. Jobs go on uncompiled.", request.region.name, reason)

    def _leave(self, queue: deque[Request], request: Request, *, open: int) -> None:
        request.batch.is_unmet |= request.is_void
        request.model.ledger.publish(request.batch)
        request.model.ledger.change(request.batch, open=open)
        with self._changed:
            queue.remove(request)
            self._started.pop(request, None)
            self._changed.notify_all()

    def _dismiss_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()
