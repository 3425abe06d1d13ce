"""The Warm-up node and `shape-cache warm`."""

import functools
import json
import signal
import subprocess
import sys
import urllib.error

import pytest
from support import ROOT
from support.workflows import COMPILE_VAE, ONE_SIZE, compile_node, submit_checked, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("packed")]
NODE = compile_node(dynamic=False, freeze_after_warmup=True, background=True)


def warm_up(model="wan", node=NODE, **inputs):
    nodes = workflow(model, node, **ONE_SIZE)
    nodes.add("warm", "ShapeCacheWarmUp", model=["model0", 0], positive=["positive", 0], **inputs)
    del nodes["save"]
    return nodes


def command(server, folder, *options):
    (folder / "job.json").write_text(json.dumps(workflow("wan", NODE, **ONE_SIZE)))
    line = [sys.executable, "-m", "shape_cache", "warm", folder / "job.json", "--url", server.url, *options]
    hear = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    return subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=hear)


def test_the_node_builds_what_is_missing_on_a_frozen_model_and_jobs_then_hit(stocked):
    job = stocked.submit(warm_up(sizes="128 \u00d7 128\n96X64x9 # video", favourites="128x128"))
    assert (job.error, job.builds) == (None, 2)
    assert stocked.history(job.id)["outputs"]["warm"]["text"][0].splitlines() == [
        *("3 of 3 covered", "128x128: covered", "96x64, 9 frames: covered, 1 built"),
        "128x128 (favourite): covered, 1 built",
    ]
    last = stocked.request("/shape_cache/nodes")["warm_ups"]["warm"][-1]
    assert last["nodes"]["model0"]["buckets"] == sorted(path.stem for path in stocked.store.glob("*/*.safetensors"))
    for edit in ({"size": (96, 64), "frames": 3}, {}):
        later = submit_checked(stocked, workflow("wan", NODE, **ONE_SIZE | edit))
        assert (later.compiled, later.run["frozen"], later.builds) == (True, True, 0)
    assert [bucket["hits"] for bucket in stocked.buckets(job.run["model_hash"]) if bucket["favourite"]] == [3 + 12]


@pytest.mark.parametrize(
    ("field", "text", "words"),
    [
        ("sizes", "64x64, 32Ox256", "'32Ox256' on line 1 is no size"),
        ("frames", "sizes", "'sizes' on line 1 is no whole"),
    ],
)
def test_a_bad_list_is_refused_once_before_the_prompt_is_queued(packed, field, text, words):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        packed.queue(warm_up(**{"sizes": "64x64", "batches": "1", "frames": "", "favourites": ""} | {field: text}))
    (error,) = json.load(refusal.value)["node_errors"]["warm"]["errors"]
    assert (error["extra_info"]["input_name"], error["message"].startswith(f"In {field}, {words}")) == (field, True)


def test_frames_for_a_picture_model_are_not_covered(packed):
    job = packed.submit(warm_up("flux", sizes="64x64x9"))
    (result,) = packed.history(job.id)["outputs"]["warm"]["shape_cache_warm_up"]
    assert (result["covered"], result["reason"], job.builds) == (False, "this model makes no video", 0)


def test_the_node_warms_a_compiled_vae_and_guidance(stocked):
    nodes = warm_up(sizes="128x128", guidance="on", vae=["vae", 0])
    kind, settings = compile_node(COMPILE_VAE, background=True)
    nodes.add("vae", kind, vae=nodes.add("decoder", "SmallVAE", kind="video", width=4), **settings)
    job = stocked.submit(nodes)
    assert {run["node_id"]: (run["eager_calls"], run["compiled_calls"] > 0) for run in job.runs} == {
        **{"model0": (0, True), "vae": (0, True)}
    }
    later = submit_checked(stocked, workflow("wan", NODE, cfg=5.0, **ONE_SIZE))
    assert (later.compiled, later.builds) == (True, 0)


def test_the_command_warms_a_running_server_and_says_what_is_not_covered(stocked, tmp_path):
    (tmp_path / "sizes.txt").write_text("# as Notepad saves it\r\n128 \u00d7 128\r\n", encoding="utf-16")
    for built in (1, 0):
        done = command(stocked, tmp_path, "--list", tmp_path / "sizes.txt", "--sizes", "80x48", "--json")
        output, progress = done.communicate()
        assert done.returncode == 0, progress
        assert [(item["entry"], item["built"]) for item in json.loads(output)["samplers"]["sampler"]] == [
            *(("128x128", 0), ("80x48", built))
        ]
        assert not built or "2 of 2: 80x48" in progress
    later = submit_checked(stocked, workflow("wan", NODE, **ONE_SIZE | {"size": (80, 48)}))
    assert (later.compiled, later.builds) == (True, 0)

    (tmp_path / "job.json").write_text(json.dumps(workflow("flux", NODE)))
    line = [sys.executable, "-m", "shape_cache", "warm", tmp_path / "job.json", "--url", stocked.url]
    done = subprocess.run([*line, "--sizes", "64x64x5"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "64x64, 5 frames: NOT covered: this model makes no video" in done.stdout) == (1, True)


def test_ctrl_c_cancels_the_warm_up_in_the_server(stocked, tmp_path):
    running = command(stocked, tmp_path, "--sizes", ", ".join(f"{16 * n}x176" for n in range(3, 10)))
    next(line for line in running.stderr if " of 7: " in line)
    running.send_signal(signal.SIGINT)
    assert ("Cancelled" in running.communicate()[1], running.returncode) == (True, 130)
    stocked.wait_for(lambda: not stocked.request("/shape_cache/nodes")["busy"])
    (run,) = stocked.request("/shape_cache/runs?last=1")["runs"]
    assert (run["state"], run["summary"], run["built"] < 7) == ("failed", "cancelled", True)
    stocked.submit(workflow("wan", NODE, **ONE_SIZE))  # a job ends the build that was going on
