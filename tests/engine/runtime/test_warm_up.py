"""Warm-up lists, `handle.warm`, and favourite sizes."""

import subprocess
import sys

import pytest
from support import ROOT
from support.probe_pack.counting import counts
from support.toys import STATIC, Compiled, toy_inputs

from shape_cache import WarmListError
from shape_cache.cli.warm_prompt import warm_up_prompt
from shape_cache.warm_list import read_entries

pytestmark = pytest.mark.graph_backend


@pytest.mark.parametrize(
    ("lists", "words"),
    [
        ({"sizes": "1024x1024, 832 \u00d7 1216;1024*768"}, ["1024x1024", "832x1216", "1024x768"]),
        (
            {"sizes": "\ufeff# mine\r\n\r\n 1280X720x81  # video\r\n64x64, // 2x2\n64x64"},
            ["1280x720, 81 frames", "64x64"],
        ),
        ({"sizes": "\uff16\uff14\uff58\uff16\uff14\uff0c96\u00a0x\u200b\t96"}, ["64x64", "96x96"]),
        ({"sizes": "64x64..96x96..128x96"}, ["96x96", "64x64", "128x96"]),
        ({"sizes": "64x64 / 96x96", "frames": "9"}, ["64x64, 9 frames", "96x96, 9 frames"]),
        ({"sizes": [(64, 32), "32x32x5"], "frames": [1, 9]}, ["64x32", "64x32, 9 frames", "32x32, 5 frames"]),
        ({"sizes": "64x64", "batches": "1-4"}, ["64x64", "64x64, batch 4"]),
        ({"sizes": "64x64", "batches": 2, "guidance": "both"}, ["64x64, batch 2", "64x64, batch 2 with guidance"]),
        ({"sizes": "", "favourites": "64x64"}, ["64x64 (favourite)"]),
    ],
)
def test_a_list_as_people_type_it(lists, words):
    assert list(map(str, read_entries(**lists))) == words


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"sizes": "64x64\n1024"}, "In sizes, '1024' on line 2 is no size"),
        ({"sizes": "64x64 96x96"}, "'64x64 96x96' on line 1 is no size"),
        ({"sizes": "1,024x1,024"}, "'1' on line 1 is no size"),
        ({"sizes": "-64x64"}, "'-64x64' on line 1 is no size"),
        ({"sizes": "64.5x64"}, "is no size"),
        ({"sizes": "9" * 5000 + "x64"}, "999...' on line 1 is no size"),
        ({"sizes": "16x9"}, "has a side of 9, which is not from 16 to 16384"),
        ({"sizes": "64x64x0"}, "has a frame count of 0"),
        ({"sizes": "96x96..64x64"}, "does not go from the least to the most"),
        ({"sizes": "64x64..96x96x5"}, "is no range"),
        ({"sizes": "64x64", "batches": "two"}, "In batches, 'two' on line 1 is no whole number"),
        ({"sizes": "64x64", "guidance": True}, "guidance must be 'off', 'on' or 'both', not True"),
        ({"sizes": "# none"}, "The list has no size"),
        ({"sizes": None}, "sizes must be text or a list, not None"),
        ({"sizes": [(16 + n, 16) for n in range(501)], "batches": "1, 2"}, "more than 1,000 entries, from 516x16 on"),
    ],
)
def test_a_bad_list_is_refused_by_its_entry(lists, message):
    with pytest.raises(WarmListError) as refusal:
        read_entries(**lists)
    assert message in str(refusal.value)


def warm(toy, sizes, **options):
    """The toy's tokens are a picture's height over 16."""
    before = counts()["builds"]
    results = toy.handle.warm(sizes, lambda entry: toy.model(*toy_inputs(entry.batch, entry.height // 16)), **options)
    return results, counts()["builds"] - before


def test_warm_builds_only_what_is_missing_on_a_frozen_model_and_says_what_is_covered(static_store):
    toy = Compiled(static_store, background=True, freeze_after_warmup=True, max_graphs=2, on_miss="error", **STATIC)
    with pytest.raises(WarmListError):
        warm(toy, "16x112, oops")
    assert toy.handle.report()["runs"] == []
    results, builds = warm(toy, "16x96, 16x112, 32x112, 16x128")
    assert [(result["covered"], result["built"]) for result in results] == [(True, 0), (True, 1), (True, 0), (False, 0)]
    assert (builds, "it has reached max_graphs (2)" in results[-1]["reason"]) == (1, True)
    job = toy(tokens=7)
    assert (job.compiled, job.run["frozen"], job.builds) == (True, True, 0)


def test_progress_can_cancel_and_a_failing_entry_does_not_stop_the_others(warm_store):
    toy, seen = Compiled(warm_store), []
    results, _ = warm(toy, "16x96, 16x112, 16x128", progress=lambda *now: seen.append(now[:2]) or len(seen) < 2)
    assert (seen, len(results)) == ([(1, 3), (2, 3)], 2)
    results = toy.handle.warm("16x16, 32x16, 48x16", lambda entry: 1 / (entry.width - 16) < 0.05 or toy())
    assert [result["reason"] for result in results] == [
        *("it failed (ZeroDivisionError: division by zero)", None, "no block of a compiled model was called")
    ]


def test_a_favourite_is_preferred_to_the_dynamic_bucket_and_outlives_a_restart(warm_store):
    def hits(toy):
        return {b["traced_at"]["x:1"]: b["hits"] for b in toy.handle.report()["models"][0]["buckets"]}

    toy = Compiled(warm_store, max_graphs=1)
    assert [warm(toy, "16x144", favourites="16x144")[1] for _ in range(2)] == [1, 0]
    restarted = Compiled(warm_store, freeze_after_warmup=True)
    jobs = [restarted(tokens=tokens) for tokens in (10, 9, 9, 11, 9)]
    assert all(job.compiled and not (job.builds or job.traces) for job in jobs)
    assert hits(restarted) == {6: 4, 9: 6}


def test_a_guider_and_a_compiled_vae_are_found_and_the_rest_is_left_out():
    kinds = {
        "load": ("UNETLoader", {}),
        "fast": ("ShapeCacheCompile", {"model": ["load", 0]}),
        "text": ("CLIPTextEncode", {}),
        "guider": ("BasicGuider", {"model": ["fast", 0], "conditioning": ["text", 0]}),
        "plain": ("KSampler", {"model": ["load", 0], "positive": ["text", 0], "latent_image": ["load", 0]}),
        "vae": ("ShapeCacheCompileVAE", {}),
        "decode": ("VAEDecodeTiled", {"vae": ["vae", 0], "samples": ["sampler", 0]}),
        "sampler": ("SamplerCustomAdvanced", {"guider": ["guider", 0], "latent_image": ["load", 0]}),
    }
    workflow = {id: {"class_type": kind, "inputs": inputs} for id, (kind, inputs) in kinds.items()}
    prompt = warm_up_prompt({"prompt": workflow}, {"sizes": "64x64"})
    assert prompt.keys() == {"load", "fast", "text", "vae", "warm-up guider"}
    links = {"model": ["fast", 0], "positive": ["text", 0], "vae": ["vae", 0]}
    assert prompt["warm-up guider"]["inputs"] == {**links, "sizes": "64x64"}


@pytest.mark.parametrize(
    ("workflow", "sizes", "message"),
    [
        ("docs/workflows/image.json", "big", "In sizes, 'big' on line 1 is no size"),
        ("example_workflows/Shape Cache image.json", "64x64", "is not in API format"),
        ("README.md", "64x64", "README.md is not JSON"),
        ("missing.json", "64x64", "missing.json cannot be read"),
    ],
)
def test_the_command_refuses_bad_input_before_it_calls_a_server_or_imports_torch(workflow, sizes, message):
    script = "import sys; sys.modules['torch'] = sys.modules['socket'].socket = None; sys.exit(main())"
    command = [sys.executable, "-c", f"from shape_cache.cli import main; {script}", "warm", workflow, "--sizes", sizes]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
