"""When a worker process starts and ends, and what jobs do meanwhile."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.buckets import ids_in
from support.speed import PYTHON_PATH
from support.toys import Block, Plain, TooLargeForAWorker, Toy
from support.versions import batch_like_1
from support.workers import Gate, in_background, until, workers

from shape_cache.blocks.call import Call
from shape_cache.blocks.host import Host
from shape_cache.builds import builder, worker
from shape_cache.builds.sketch import Sketch
from shape_cache.util import process

QUEUED = "Block ran uncompiled: it is being built in the background"


@pytest.fixture(autouse=True)
def gate(monkeypatch):
    """Each test has a builder of its own, whose worker is gone before the next."""
    gate = Gate()
    monkeypatch.setattr(builder, "IDLE_SECONDS", 1.0)
    monkeypatch.setattr("shape_cache.runtime.engine.script_builder", builder.Builder(gate))
    yield gate
    until(lambda: not workers())


def environment():
    return {**os.environ, "PYTHONPATH": PYTHON_PATH}


def test_jobs_run_eagerly_until_one_worker_has_built_one_bucket_for_all_of_them(store, gate, caplog):
    toy, gate.is_open = in_background(store), False
    jobs = [toy(batch_like_1(batch), tokens) for batch, tokens in ((1, 6), (1, 6), (2, 9), (3, 5))]
    assert all(job.eager and QUEUED in job.reasons and not (job.builds or job.traces) for job in jobs)
    assert jobs[0].run["summary"] == "not compiled: it is being built in the background"
    assert (toy.handle.wait(0.5), workers()) == (False, [])

    gate.is_open = True
    (child,) = until(workers)
    until(lambda: child.nice() > psutil.Process().nice())
    (entry,) = toy.handle.report()["background"]
    assert (entry["region"], entry["where"], entry["pid"]) == ("Block", "worker", child.pid)
    with toy.handle.run():
        toy()
        assert toy.handle.wait(300)
        assert toy(tokens=11).eager  # this run began before the bucket was there
    assert toy.handle.wait(300)
    job = toy(batch_like_1(2), 13)
    assert (job.compiled, job.run["restored"], job.builds, job.traces, job.compiler_runs) == (True, 1, 0, 0, 0)
    assert (len(ids_in(store)), caplog.text.count("has built Block in the background")) == (1, 1)
    assert {(run["summary"], run["advice"]) for run in toy.handle.report()["runs"][:4]} == {
        ("not compiled: it had no build yet, and has one now", "Run it again.")
    }


def test_the_region_that_gains_most_is_built_first(store, gate, monkeypatch):
    model, asked, gate.is_open = Toy(Plain), [], False
    model.stack.extend(Block() for _ in range(3))
    monkeypatch.setattr(builder.Builder, "_attend", lambda _, request: bool(asked.append(request.region.name)))
    monkeypatch.setattr(builder, "_PAUSE_SECONDS", 60)
    toy = in_background(store, model)
    assert (toy().eager, toy.handle.wait(60), asked[0]) == (True, True, "Block")


def test_a_worker_gives_way_when_the_memory_is_needed_and_starts_again(tmp_path, gate):
    (tmp_path / "file").touch()
    toy = in_background(tmp_path / "file" / "store")  # which cannot be written, either
    first = toy()
    (child,) = until(workers)
    gate.is_open = False
    until(lambda: not child.is_running())
    gate.is_open = True
    assert toy.handle.wait(300)
    assert (toy().compiled, first.builds) == (True, 0)
    assert "so a restart will lose it" in " ".join(toy.handle.report()["runs"][0]["reasons"])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (signal.SIGKILL, "was killed, perhaps for lack of memory"),
        (signal.SIGSEGV, "crashed (status -11"),
        (signal.SIGSTOP, "gave no answer in 2 s, and was stopped"),
        (None, "ran out of memory (MemoryError"),
    ],
)
def test_a_lost_worker_is_reported_and_tried_once_more(store, monkeypatch, fault, cause):
    if fault == signal.SIGSTOP:
        monkeypatch.setattr(worker, "HANG_SECONDS", 2)
    toy = in_background(store, Toy(Block if fault else TooLargeForAWorker), freeze_after_warmup=True)
    for _ in range(2):
        job = toy()
        assert (job.eager, job.run["frozen"]) == (True, False)
        if fault:
            until(workers)[0].send_signal(fault)
        assert toy.handle.wait(300)
        assert f"was not built: the build worker {cause}" in toy.handle.report()["runs"][-1]["summary"]
    job = toy()
    assert (job.eager, job.builds, workers(), ids_in(store)) == (True, 0, [], set())
    assert "After 2 failures it is not tried again" in job.reasons


def test_the_worker_dies_with_its_process(store):
    script = f"from support.toys import *; toy = Compiled({str(store)!r}, background=True); toy(); input()"
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), stdin=subprocess.PIPE) as parent:
        (child,) = until(lambda: [c for c in psutil.Process(parent.pid).children() if "entry.py" in str(c.cmdline())])
        parent.kill()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert ids_in(store) == set()


def test_a_short_script_ends_only_when_its_bucket_is_stored_and_says_why(store):
    script = f"from support.toys import *; assert Compiled({str(store)!r}, Toy(Plain), background=True)().eager"
    ended = subprocess.run(
        [sys.executable, "-c", script], env=environment(), capture_output=True, text=True, check=True
    )
    assert "Shape Cache is finishing its builds, so that the next run is compiled" in ended.stderr
    job = in_background(store, Toy(Plain))()
    assert (job.compiled, job.builds) == (True, 0)


def test_the_compilers_of_a_worker_that_was_killed_end_too(tmp_path):
    (entry := tmp_path / "worker.py").write_text(
        "import os, subprocess; os.setpgid(0, 0); print(subprocess.Popen(['sleep', '600']).pid, flush=True)"
    )
    with process.start_worker(entry, None) as killed:
        compiler = psutil.Process(int(killed.stdout.readline()))
        killed.wait()
        process.kill_worker(killed)
    assert until(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE)


def test_on_windows_a_worker_is_stopped_with_its_tree_of_processes(tmp_path, monkeypatch):
    (taskkill := tmp_path / "taskkill").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/asked"')
    taskkill.chmod(0o755)
    with subprocess.Popen(["sleep", "600"]) as running, monkeypatch.context() as windows:
        windows.setenv("PATH", str(tmp_path))
        windows.setattr(process, "sys", SimpleNamespace(platform="win32"))
        windows.setattr(subprocess, "CREATE_NO_WINDOW", 0, raising=False)
        process.kill_worker(running)
    assert (tmp_path / "asked").read_text().split() == ["/F", "/T", "/PID", str(running.pid)]


def test_a_sketch_has_no_weight_and_keeps_no_model():
    block, inputs = Block(512), (torch.randn(1, 300, 512), torch.randn(1, 4, 512))
    block.note = lambda: block
    block.parent = [Toy(width=512)]
    sketch = Sketch.of(Call(Host(), block, block.forward, inputs, {}).frame(), None)
    assert len(sketch.data) < 4000
    assert sketch.bytes == sum(tensor.nbytes for tensor in (*block.parameters(), *inputs))
    weight = weakref.ref(block.up.weight)
    block = None
    gc.collect()
    assert weight() is None
    assert not sketch.frame().block.up.weight.any()


def test_a_class_that_no_worker_can_import_is_built_in_the_job(store):
    class Local(Block):
        pass

    job = in_background(store, Toy(Local))()
    assert (job.compiled, job.builds, workers()) == (True, 1, [])
    assert "Local was built in the job: a worker cannot import its class Local." in job.reasons


def test_a_job_that_may_not_run_eagerly_waits_for_its_build(store):
    job = in_background(store, on_miss="error")()
    assert (job.compiled, job.builds, workers()) == (True, 1, [])
