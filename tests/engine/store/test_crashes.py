"""Real processes that die in a write, or race. `engine/test_faults.py` has the same with jobs."""

import os
import subprocess
import sys
import textwrap

import pytest
from support.buckets import MODEL, looked_up, made_up, stocked
from support.speed import PYTHON_PATH

from shape_cache.store import Store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")
PRELUDE = """
import itertools, os, resource, shutil, signal, sys
from pathlib import Path
from support.buckets import *
from shape_cache.store import UnreadableBucket
from shape_cache.store.config import Config
folder = Path(sys.argv[1])
"""
# Writes a new bucket and one that is there, in a copy of the store each time, until a writer survives.
DYING = """
for point in itertools.count():
    copy = shutil.copytree(folder, folder.parent / "copies" / str(point))
    if not (child := os.fork()):
        die_at(point)
        for number in (2, 0):
            Store(copy).write(*made_up(number))
        os._exit(0)
    if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        sys.exit(os.WEXITSTATUS(status))
"""
DEATHS = {
    "kill -9 at each line": """
        def die_at(point):
            lines = itertools.count()
            def trace(frame, event, _):
                if frame.f_code.co_filename.endswith(("util/files.py", "store/local.py")):
                    if event == "line" and next(lines) == point:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return trace
            sys.settrace(trace)
        """,
    "killed within the data": """
        def die_at(point):
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (point * 251, point * 251))
        """,
}


def start(folder, *scripts):
    environment = os.environ | {"PYTHONPATH": PYTHON_PATH}
    script = "\n".join(map(textwrap.dedent, (PRELUDE, *scripts)))
    return subprocess.Popen([sys.executable, "-c", script, folder], env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("death", DEATHS.values(), ids=DEATHS)
def test_a_death_at_any_point_of_a_write_loses_nothing_and_the_next_write_clears_up(store, death):
    old = stocked(store, 2)
    writers = start(store, death, DYING)
    writers.communicate()
    copies, leftovers = list((store.parent / "copies").iterdir()), 0
    assert (writers.returncode, len(copies) > 40) == (0, True)
    contents = {header.id: blobs for header, blobs in map(made_up, range(3))}
    for copy in copies:
        local = Store(copy)
        listing = looked_up(local, old[0])
        assert (listing.problems, all(header in listing.headers for header in old)) == ([], True)
        assert all(local.read(header) == contents[header.id] for header in listing.headers)
        for path in copy.glob("*/*.tmp"):
            leftovers += 1
            os.utime(path, (1, 1))
        local.write(*made_up(2))
        assert {path.name for path in (copy / MODEL).iterdir()} == {f"{id}.safetensors" for id in contents}
    assert leftovers


def test_readers_get_a_whole_bucket_or_a_miss_while_other_processes_replace_and_evict(store):
    stocked(store, 1)
    write = """
        local = Store(folder, Config(max_size=25_000))
        for number in itertools.cycle(range(4)):
            local.write(*made_up(number))
        """
    read = """
        local, hits, misses = Store(folder), 0, 0
        contents = {header.id: blobs for header, blobs in map(made_up, range(4))}
        while hits < 300 or misses < 3:
            listing = looked_up(local, made_up(0)[0])
            assert not listing.problems, listing.problems
            time.sleep(0.002)
            for header in listing.headers:
                try:
                    assert local.read(header) == contents[header.id]
                    hits += 1
                except UnreadableBucket as error:
                    assert "was evicted or removed" in str(error), error
                    misses += 1
        """
    writers, reader = [start(store, write) for _ in range(2)], start(store, "import time", read)
    try:
        assert reader.wait(300) == 0
        assert [writer.poll() for writer in writers] == [None, None]
    finally:
        for process in (reader, *writers):
            process.kill()
            process.communicate()
