"""A build in the server has a thread of its own, so that whoever waits for it can leave at once."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from ..compiler.isolation import GivenUp, given_up

GLANCE_SECONDS = 0.05

T = TypeVar("T")
_running: dict[threading.Thread, threading.Event] = {}


def start(work: Callable[[], T]) -> futures.Future[T]:
    """The future is cancelled if the work is given up."""
    future: futures.Future[T] = futures.Future()
    event = threading.Event()

    def run() -> None:
        given_up.set(event)
        try:
            future.set_result(work())
        except GivenUp:
            future.cancel()
        except BaseException as error:
            future.set_exception(error)
        finally:
            del _running[thread]

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="Shape Cache build", daemon=True)
    _running[thread] = event
    thread.start()
    return future


def wait_for(future: futures.Future[T], meanwhile: Callable[[], object]) -> bool:
    """Whether it has ended. If `meanwhile` gives something true or raises, this returns, and the work goes on."""
    while not future.done() and not meanwhile():
        futures.wait([future], GLANCE_SECONDS)
    return future.done()


def is_busy() -> bool:
    return bool(_running)


def give_up_all(timeout: float) -> None:
    """Before a job, whose Python a build would slow to a crawl. One that is waiting for a compiler ends after that."""
    running = _running.copy()
    for event in running.values():
        event.set()
    for thread in running:
        thread.join(timeout / len(running))
