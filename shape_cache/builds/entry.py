"""The entry point of a build worker. It is run as a file, so it starts with nothing but the standard library.

The server writes pickles to its standard input and reads pickles from its standard output. When the input closes, as it
does however the server ends, the worker and its compilers end too.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, BinaryIO

_NICENESS = 10  # at 19 a build would never end on a machine whose jobs fill every core


def main() -> None:
    if sys.platform != "win32":  # there the priority is set at the start
        os.setpgid(0, 0)
        os.nice(_NICENESS)
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Libraries print, and on Windows some hang at their import while a thread reads the standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()

    gc.set_threshold(50_000)  # at the usual 700, a tenth of an import or a build is garbage collection
    sys.path[:], root, location, module, setup = inbox.get()
    spec = importlib.util.spec_from_file_location(root, location)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[root] = importlib.util.module_from_spec(spec)  # under the server's name for it, which pickles use
    spec.loader.exec_module(sys.modules[root])
    if prepared := pickle.loads(setup):
        prepared[0](*prepared[1])
    work = importlib.import_module(module)
    gc.freeze()
    while True:
        pickle.dump(pickle.dumps(work.answer(inbox.get())), answers)
        answers.flush()


def _listen(requests: BinaryIO, inbox: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(Exception):
        while True:
            inbox.put(pickle.load(requests))
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
