"""The default settings on a new install: no job waits for a build."""

import shutil
import time

import psutil
import pytest
from support import relative_error
from support.buckets import RELEASED_WAN
from support.versions import batch_like_1
from support.workflows import bypassed, compile_node, lora, small, submit_checked, waiting_node, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("background")]
SMALL = {"size": (64, 64)}
NODE = compile_node(background=True)


@pytest.fixture(scope="module")
def fresh(install):
    with install(pack_name="shape cache-0.1").running() as running:
        yield running


def test_with_freeze_one_warm_up_job_turns_later_ones_compiled_with_no_build_in_the_server(fresh):
    node = compile_node(background=True, freeze_after_warmup=True)
    first = submit_checked(fresh, workflow("flux", lora("flux"), node, ("DynamicVRAM", {}), ("Watch", {}), **SMALL))
    assert (first.eager, first.run["frozen"], first.run["queued_builds"]) == (True, False, True)
    second = submit_checked(fresh, workflow("flux", node, size=(96, 64)))
    assert (second.eager, second.run["frozen"]) == (True, True)
    assert fresh.memory_after_freeing()["watched"] == 0  # the queued builds hold no model
    fresh.wait_for_builds()
    for edit in ({"size": (128, 96)}, {"batch": batch_like_1(2), "tokens": 9}):
        job = submit_checked(fresh, workflow("flux-finetune", node, **edit))
        assert (job.compiled, job.run["frozen"], job.reasons) == (True, True, "")
    assert fresh.request("/probe/counts") == {"builds": 0, "traces": 0, "compiler_runs": 0}
    assert fresh.graphs_on_disk() == len(fresh.buckets(job.run["model_hash"])) == 2


def test_a_job_that_fits_only_compiled_waits_for_its_build_and_is_verified_on_fewer_tokens(fresh):
    node = compile_node(background=True, duck_shape=True)
    nodes = workflow("wan", node, ("FitsOnlyCompiled", {}), size=(512, 384), tokens=8)
    job = fresh.submit(nodes)
    assert (job.error, job.builds, job.run["compiled_calls"], job.run["eager_calls"]) == (None, 1, 6, 1)
    assert "ran out of memory uncompiled" in job.reasons
    assert "unverified" not in job.reasons
    assert "ran out of memory" in fresh.submit(bypassed(nodes)).error["exception_message"]
    nodes["sampler"]["inputs"]["model"] = ["loader", 0]
    assert relative_error(job.latents["save"], fresh.submit(nodes).latents["save"]) < 1e-4
    fresh.wait_for_builds()


@pytest.mark.parametrize(
    ("model", "greedy"), [(small("one-level UNet"), False), ("wan-quantised", True)], ids=["UNet", "quantised, greedy"]
)
def test_ten_queued_jobs_on_a_full_card_end_compiled(fresh, tmp_path, model, greedy):
    before, start = fresh.request("/probe/counts"), len(fresh.log)
    jobs = [workflow(model, NODE, ("FullCard", {"greedy": greedy}), **SMALL) for _ in range(10)]
    for number, nodes in enumerate(jobs[:9]):  # each takes a while, so that the queue is never empty
        until = str(tmp_path / str(number))
        nodes["save"]["inputs"]["samples"] = nodes.add("hold", "Hold", samples=["sampler", 0], until=until)
    ids = list(map(fresh.queue, jobs))
    for number, id in enumerate(ids[:9]):
        fresh.wait_for(lambda id=id: any(run["prompt_id"] == id for run in fresh.request("/shape_cache/runs")["runs"]))
        if number == 1 and not greedy:
            fresh.wait_for_builds()  # beside a job
        elif number < 5:
            time.sleep(1.2)  # in which the builder looks for room
        (tmp_path / str(number)).touch()
    fresh.history(ids[-1])
    first, last = (fresh.request(f"/shape_cache/runs/{id}")["runs"][0] for id in (ids[0], ids[-1]))
    assert (first["compiled_calls"], last["eager_calls"], "holds the queue" in fresh.log[start:]) == (0, 0, greedy)
    job = submit_checked(fresh, workflow(model, NODE, ("RoomyCard", {"nonce": int(greedy)}), size=(96, 80)))
    assert (job.compiled, job.reasons, fresh.request("/probe/counts")) == (True, "", before)


def test_a_killed_worker_is_reported_and_the_next_job_asks_again(fresh):
    nodes = [workflow("wan", compile_node(background=True, dynamic=False), **SMALL) for _ in range(3)]
    first = fresh.submit(nodes[0])
    pid = fresh.wait_for(lambda: [b["pid"] for b in fresh.request("/shape_cache/nodes")["background"] if b["seconds"]])
    psutil.Process(*pid).kill()
    fresh.wait_for_builds()
    (run,) = fresh.request(f"/shape_cache/runs/{first.id}")["runs"]
    assert run["summary"].startswith("not compiled: WanAttentionBlock was not built: the build worker was killed")
    assert submit_checked(fresh, nodes[1]).eager
    fresh.wait_for_builds()
    assert submit_checked(fresh, nodes[2]).compiled


def test_another_packs_model_is_built_by_the_worker_and_so_are_its_pieces(fresh):
    before, model = (
        fresh.request("/probe/counts"),
        ("LaterModel", {"family": "unknown", "change": "attention in a closure"}),
    )
    first = submit_checked(fresh, workflow(model, NODE, **SMALL))
    fresh.wait_for_builds()
    (run,) = fresh.request(f"/shape_cache/runs/{first.id}")["runs"]
    assert (first.eager, [reason for reason in run["reasons"] if "in the server" in reason]) == (True, [])
    job = submit_checked(fresh, workflow(model, NODE, size=(96, 64), batch=batch_like_1(2)))
    assert (job.compiled, job.run["in_pieces"], fresh.request("/probe/counts")) == (True, True, before)


def test_a_class_that_no_worker_can_import_is_built_in_the_idle_server_and_a_job_does_not_wait_for_that(
    fresh, tmp_path
):
    node, before = compile_node(background=True, freeze_after_warmup=True), fresh.request("/probe/counts")
    held = workflow(small("unlisted"), node, ("HeldBuild", {"until": str(tmp_path / "build")}), **SMALL)
    held["save"]["inputs"]["samples"] = held.add("hold", "Hold", samples=["sampler", 0], until=str(tmp_path / "go"))
    id = fresh.queue(held)
    try:
        fresh.wait_for(lambda: [b for b in fresh.request("/shape_cache/nodes")["background"] if b["where"] == "server"])
        assert fresh.request("/probe/counts") == before
    finally:
        (tmp_path / "go").touch()
    try:
        fresh.wait_for((tmp_path / "build.held").exists)
        assert submit_checked(fresh, workflow(small("unlisted"), node, **SMALL)).eager
        assert fresh.request("/probe/counts")["builds"] == before["builds"]
    finally:
        (tmp_path / "build").touch()
    fresh.wait_for_builds()
    (run,) = fresh.request(f"/shape_cache/runs/{id}")["runs"]
    assert "while the queue is empty: a worker cannot import its class Unlisted." in " ".join(run["reasons"])
    job = submit_checked(fresh, workflow(small("unlisted"), node, size=(96, 64)))
    assert (job.compiled, job.run["frozen"], job.builds) == (True, True, 0)
    assert fresh.request("/probe/counts")["builds"] == before["builds"] + 1


def test_a_hook_on_a_norm_gets_a_bucket_that_calls_its_norms(fresh):
    node = waiting_node(dynamic=False, unbacked=False)
    hooked = [("TorchHook", {"path": f"blocks.{index}.self_attn.norm_q", "strength": 2.0}) for index in range(3)]
    job = submit_checked(fresh, workflow("wan", node, *hooked, **SMALL))
    assert (job.builds, job.compiled) == (1, True)


def test_a_frozen_model_whose_bucket_has_an_earlier_graph_form_is_built_again_by_itself(fresh):
    shutil.copytree(RELEASED_WAN, fresh.store, dirs_exist_ok=True)
    node = compile_node(background=True, freeze_after_warmup=True)
    first = submit_checked(fresh, workflow(small("Wan"), node, **SMALL))
    assert (first.eager, first.run["frozen"], first.run["queued_builds"]) == (True, False, True)
    assert "Shape Cache's graph form changed from unset to 2" in first.reasons
    fresh.wait_for_builds()
    job = submit_checked(fresh, workflow(small("Wan"), node, size=(96, 64)))
    assert (job.compiled, job.run["frozen"], job.builds) == (True, True, 0)
    (old,) = RELEASED_WAN.glob("*/*.safetensors")
    assert [b["pinned"] for b in fresh.buckets(job.run["model_hash"]) if b["id"] == old.stem] == [True]
    assert (fresh.store / old.relative_to(RELEASED_WAN)).read_bytes() == old.read_bytes()
