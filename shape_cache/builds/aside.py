"""Builds in the server have a thread of their own, so that whoever waits for one can leave at once.

It is one thread, and never ends: torch keeps pointers to what a thread that has traced owns.
"""

from __future__ import annotations

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from ..compiler.isolation import given_up

GLANCE_SECONDS = 0.05

T = TypeVar("T")
_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_open: dict[futures.Future[Any], threading.Event] = {}  # with what gives each up
_first = threading.Lock()  # taken for good by whoever starts the thread


def start(work: Callable[[], T]) -> futures.Future[T]:
    """The future has GivenUp if the work is."""
    future: futures.Future[T] = futures.Future()
    event, context = threading.Event(), contextvars.copy_context()

    def run() -> None:
        given_up.set(event)
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del _open[future]

    _open[future] = event
    _tasks.put(lambda: context.run(run))
    if _first.acquire(blocking=False):
        threading.Thread(target=_serve, name="Shape Cache build", daemon=True).start()
    return future


def _serve() -> None:
    while True:
        _tasks.get()()


def wait_for(future: futures.Future[T], meanwhile: Callable[[], object]) -> bool:
    """Whether it has ended. If `meanwhile` gives something true or raises, this returns, and the work goes on."""
    while not future.done() and not meanwhile():
        futures.wait([future], GLANCE_SECONDS)
    return future.done()


def is_busy() -> bool:
    return bool(_open)


def give_up_all(timeout: float) -> None:
    """Before a job, whose Python a build would slow to a crawl. One that is waiting for a compiler ends after that."""
    for event in (builds := _open.copy()).values():
        event.set()
    futures.wait(builds, timeout)
