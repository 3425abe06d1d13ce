"""The server's end of a worker process."""

from __future__ import annotations

import contextlib
import pickle
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..blocks.host import Process
from ..util import process
from . import work

HANG_SECONDS = 30 * 60.0  # for one bucket
_GLANCE_SECONDS = 0.2


class Lost(Exception):
    """The worker has crashed or hung."""


class Unwelcome(Exception):
    """The build was given up, through no fault of its own."""


class Worker:
    def __init__(self, host: Process) -> None:
        """Raises OSError."""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        self._process = process.start_worker(Path(__file__).with_name("entry.py"), self._errors)
        self._answers: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        root = __name__.partition(".")[0]
        self._outbox.put((sys.path, root, sys.modules[root].__file__, work.__name__, pickle.dumps(host.worker_setup())))
        # Both in threads: a hung worker would block a read, and a write too.
        for target in (self._write, self._read):
            threading.Thread(target=target, name="Shape Cache worker pipe", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def build(self, task: work.Task, is_welcome: Callable[[], bool]) -> work.Answer:
        """After Lost or Unwelcome the worker must be stopped."""
        self._outbox.put(pickle.dumps(task))
        for _ in range(round(HANG_SECONDS / _GLANCE_SECONDS)):  # not the clock, which goes on while a laptop sleeps
            try:
                answer = self._answers.get(timeout=_GLANCE_SECONDS)
            except queue.Empty:
                if is_welcome():
                    continue
                raise Unwelcome from None
            if answer is None:
                raise Lost(self._cause_of_death())
            result: work.Answer = pickle.loads(answer)
            return result
        raise Lost(f"the build worker gave no answer in {HANG_SECONDS:.0f} s, and was stopped")

    def stop(self) -> None:
        process.kill_worker(self._process)
        self._outbox.put(None)
        self._errors.close()

    def _cause_of_death(self) -> str:
        deadline = time.monotonic() + 5
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._process.returncode == -9:
            return "the build worker was killed, perhaps for lack of memory"
        self._errors.seek(max(self._errors.seek(0, 2) - 300, 0))
        last = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        return f"the build worker crashed ({': '.join([f'status {self._process.returncode}', *last])})"

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(Exception), self._process.stdout as pipe:
            while True:
                self._answers.put(pickle.load(pipe))
        self._answers.put(None)
