"""Freeze, and buckets that outlive a restart."""

import re
import shutil

import pytest
from support.workflows import compile_node, small, submit_checked, waiting_node, workflow

pytestmark = pytest.mark.comfyui
SMALL = {"size": (64, 64)}


def static(**settings):
    return waiting_node(dynamic=False, unbacked=False, **settings)


def check_frozen(server, restored):
    def job(**options):
        done = submit_checked(server, workflow("wan", static(freeze_after_warmup=True), **SMALL, **options))
        assert (done.builds, done.compiler_runs, done.run["frozen"]) == (0, 0, True)
        return done

    for miss, reason in (
        (job(frames=20), "the token count of x is 320; it was built for "),
        (job(frames=12, cfg=3.0), "batch is 2; it was built for 1."),
    ):
        assert (miss.run["compiled_calls"], miss.traces) == (0, 0)
        assert reason in miss.reasons
    for hit in (job(frames=12), job(frames=16)):
        assert (hit.compiled, hit.run["restored"]) == (True, restored)


def move_packages(pack, *packages):
    """As a later release might."""
    for package in packages:
        (pack / package).rename(pack / f"{package}_moved")
    names = "|".join(package.split("/")[-1] for package in packages)
    for path in pack.rglob("*.py"):
        imports = rf"(?m)^(\s*from \.+(?:shape_cache\.)?(?:{names}))(?=\.| import)"
        path.write_text(re.sub(imports, r"\1_moved", path.read_text("utf-8")), "utf-8")


def test_exact_buckets_freeze_and_a_restart_with_a_copy_of_the_store(warm, install, tmp_path):
    jobs = [submit_checked(warm, workflow("wan", static(), frames=frames, **SMALL)) for frames in (12, 16, 12)]
    assert [(job.builds, job.compiled) for job in jobs] == [(1, True), (1, True), (0, True)]
    check_frozen(warm, restored=0)

    other = install(pack_name="ComfyUI Shape-Cache v0.1")
    move_packages(other.pack, "shape_cache/blocks", "shape_cache/compiler")
    shutil.copytree(warm.store, tmp_path / "copied")
    (tmp_path / "temp").mkdir()
    with other.running(SHAPE_CACHE_DIR=str(tmp_path / "copied"), TMPDIR=str(tmp_path / "temp")):
        check_frozen(other, restored=1)
        stopped = other.submit(workflow("wan", static(freeze_after_warmup=True, on_miss="error"), frames=20, **SMALL))
        assert "token count of x is 320" in stopped.error["exception_message"]
        assert "on_miss is 'error'" in stopped.error["exception_message"]
        assert (stopped.builds, stopped.run["state"]) == (0, "failed")
        for model, regions in (("flux-finetune", 2), ("wan-finetune", 1)):
            job = submit_checked(other, workflow(model, compile_node(), size=(320, 192), batch=2, tokens=50))
            assert (job.builds, job.compiler_runs, job.run["restored"], job.compiled) == (0, 0, regions, True)
            assert job.traces == regions  # the bindings name modules that have moved
    assert not other.store.exists()


def test_a_frozen_and_an_unfrozen_model_in_one_workflow(warm):
    def both(size):
        frozen = workflow("flux", static(freeze_after_warmup=True, warmup_runs=0), size=size, prefix="a")
        job = submit_checked(warm, frozen | workflow(small("unknown"), static(), size=size, prefix="b"))
        return job, {run["node_id"]: (run["frozen"], run["built"], run["eager_calls"]) for run in job.runs}

    for size in ((80, 64), (96, 64)):
        job, runs = both(size)
        assert job.builds == 1
        assert runs == {"amodel0": (True, 0, 12), "bmodel0": (False, 1, 0)}


def test_both_passes_warm_up_before_the_freeze_and_a_failed_job_does_not_count(warm):
    node = waiting_node(dynamic=False, freeze_after_warmup=True)  # a policy that no other test has warmed
    model = small("unknown")
    failing = workflow(model, node, size=(48, 48))
    failing["fail"] = {"class_type": "Fail", "inputs": {"samples": ["sampler", 0]}}
    failing["save"]["inputs"]["samples"] = ["fail", 0]
    failed = warm.submit(failing)
    assert (failed.builds, failed.run["state"]) == (1, "failed")

    first = submit_checked(warm, workflow(model, node, hires=1.5, **SMALL))
    assert (first.run["frozen"], first.builds, first.compiled) == (False, 2, True)
    again = submit_checked(warm, workflow(model, node, hires=1.5, **SMALL))
    assert (again.run["frozen"], again.builds, again.compiled) == (True, 0, True)
    larger = submit_checked(warm, workflow(model, node, hires=2.0, **SMALL))
    assert (larger.builds, larger.run["compiled_calls"], larger.run["eager_calls"]) == (0, 6, 6)


def test_two_nodes_with_one_model_hash_share_buckets_and_count_a_prompt_once(warm):
    node = waiting_node(unbacked=False, freeze_after_warmup=True, warmup_runs=2)  # again a policy of its own
    one, tuned = small("unknown"), small("unknown", seed=1)

    def both():
        nodes = workflow(one, node, prefix="a", **SMALL) | workflow(tuned, node, prefix="b", **SMALL)
        job = submit_checked(warm, nodes)
        return job.builds, [(run["frozen"], run["eager_calls"]) for run in job.runs]

    assert [both(), both(), both()] == [(1, [(False, 0)] * 2), (0, [(False, 0)] * 2), (0, [(True, 0)] * 2)]
