"""The JSON routes and the Report node, as a headless client uses them."""

import json
import re
import shutil

import pytest
from support import ROOT, relative_error
from support.versions import UNBACKED
from support.workflows import ONE_SIZE, bypassed, submit_checked, waiting_node, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("packed")]
FROZEN = {"freeze_after_warmup": True}
MODEL, BUCKET = "/shape_cache/remove_model", "/shape_cache/remove_bucket"
SOME = "0123456789abcdef"
BATCHES = "any batch" if UNBACKED else "batch 1"


def job_of(*chain, model="wan", edit=(), **settings):
    return workflow(model, *chain, waiting_node(dynamic=False, **settings), **ONE_SIZE | dict(edit))


def only_model(server):
    (model,) = server.request("/shape_cache/models")["models"]
    return model


def bucket_file(server):
    (path,) = server.store.glob("*/*.safetensors")
    return path


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_model_that_is_only_on_disk_is_listed_and_its_hits_add_up(stocked):
    path, model = bucket_file(stocked), only_model(stocked)
    (entry,) = model.pop("policies")
    (bucket,) = entry.pop("buckets")
    assert model == {
        **{"model_hash": path.parent.name, "architecture": "WanModel", "part": "model", "used_at": model["used_at"]},
        **{"labels": model["labels"], "bytes": path.stat().st_size, "frozen": None, "speeds": [], "problems": []},
        **{"unlisted_buckets": 0, "built_at": model["built_at"]},
        **dict.fromkeys(("saved_seconds", "speed_words", "saved_words")),
    }
    assert "wan.safetensors" in model["labels"]
    assert (entry["policy"]["dynamic"], entry["warm"], entry["runs"]) == (False, True, 1)
    size = {"width": 128, "height": 128, "frames": 1, "batch": 1, "guidance": False, "prompt_tokens": 8, "action": None}
    assert bucket == {
        **{"id": path.stem, "region": "WanAttentionBlock", "covers": f"128x128, {BATCHES}, prompts of 8 tokens"},
        "ranges": {"tokens": [64, 64], "prompt_tokens": [8, 8], "batch": [1, None if UNBACKED else 1]},
        **{
            "built_for": size,
            "pinned": False,
            "build_seconds": bucket["build_seconds"],
            "live": False,
            "favourite": False,
            "unusable": None,
        },
        **{"hits": 12, "bytes": path.stat().st_size},
    }

    job = submit_checked(stocked, job_of(model="wan-finetune", **FROZEN))
    assert (job.builds, job.run["summary"]) == (0, "compiled, restored from disk")
    model, (bucket,) = only_model(stocked), stocked.buckets(path.parent.name)
    assert {"wan.safetensors", "wan-finetune.safetensors"} <= set(model["labels"])
    assert (model["frozen"], bucket["live"], bucket["hits"]) == (True, True, 24)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"size": (1216, 832), "steps": 1}, "1216x832"),
        ({"frames": 3}, "128x128, 9 frames"),
        ({"tokens": 20}, "128x128 with a prompt of 20 tokens"),
    ],
)
def test_a_run_is_found_by_its_prompt_and_says_what_was_not_warm(stocked, edit, words):
    job = stocked.submit(job_of(edit=edit, **FROZEN))
    assert stocked.request(f"/api/shape_cache/runs/{job.id}") == {"runs": [job.run]}
    assert stocked.request("/shape_cache/runs?last=1") == {"runs": [job.run]}
    assert (job.run["summary"], job.traces) == (f"not compiled: frozen, and {words} has no build", 0)
    assert (job.run["compiled_seconds"], job.run["mixed_seconds"]) == (0, 0)
    assert 0 < job.run["eager_seconds"] <= job.seconds
    (miss,) = job.run["misses"]
    assert (miss["region"], miss["calls"]) == ("WanAttentionBlock", job.run["eager_calls"])
    assert "run it once with freeze off. With any size on, one build covers" in miss["advice"]
    (leaf,) = miss["tree"]["leaves"]
    assert (leaf["bucket_id"], leaf["why"] in miss["detail"]) == (bucket_file(stocked).stem, True)


def test_a_file_whose_only_job_has_missed_is_known_to_the_store(stocked):
    assert stocked.submit(job_of(model="wan-finetune", edit={"size": (64, 64)}, **FROZEN)).eager
    (notes,) = stocked.store.glob("*/model.json")
    assert "wan-finetune.safetensors" in json.loads(notes.read_text())["labels"]


def test_the_report_node_puts_the_finished_record_into_the_history(stocked):
    nodes = job_of()
    nodes.add("text", "PreviewAny", source=[nodes.add("report", "ShapeCacheReport", source=["sampler", 0])[0], 1])
    nodes["save"]["inputs"]["samples"] = ["report", 0]
    job, cached = stocked.submit(nodes), stocked.submit(nodes)
    outputs = stocked.history(job.id)["outputs"]
    assert outputs["report"] == {"shape_cache": [job.run], "text": ["wan.safetensors · compiled, restored from disk"]}
    assert job.run["state"] == "finished"
    assert [run["compiled_calls"] for run in json.loads(outputs["text"]["text"][0])] == [12]

    assert stocked.history(cached.id)["outputs"]["report"]["shape_cache"] == [job.run]
    status, message = stocked.refusal(f"/shape_cache/runs/{cached.id}")
    assert (status, "served it from its cache" in message) == (404, True)

    plain = stocked.submit(bypassed(nodes))
    assert stocked.history(plain.id)["outputs"]["report"]["shape_cache"] == []
    assert relative_error(job.latents["save"], plain.latents["save"]) < 1e-4


def test_a_removed_bucket_leaves_the_disk_and_the_process(stocked):
    assert stocked.submit(job_of()).compiled
    path = bucket_file(stocked)
    body = {"model_hash": path.parent.name, "bucket_id": path.stem}
    assert stocked.request(BUCKET, body) == {"removed": body}
    assert (path.exists(), stocked.buckets(path.parent.name)) == (False, [])
    assert stocked.refusal(BUCKET, body) == (404, f"There is no bucket {path.stem} of model {path.parent.name}.")
    assert submit_checked(stocked, job_of(warmup_runs=0, **FROZEN)).eager
    again = submit_checked(stocked, job_of(**FROZEN))
    assert (again.builds, again.compiled, "warms up afresh" in again.reasons) == (1, True, True)
    assert [bucket["hits"] for bucket in stocked.buckets(path.parent.name)] == [12]


def test_a_model_is_not_removed_under_its_job_and_other_files_stay(stocked, tmp_path):
    folder, nodes = bucket_file(stocked).parent, job_of()
    (folder / "mine.txt").write_text("not the store's")
    nodes["save"]["inputs"]["samples"] = nodes.add("hold", "Hold", samples=["sampler", 0], until=str(tmp_path / "go"))
    id = stocked.queue(nodes)
    try:
        live = stocked.wait_for(lambda: (seen := stocked.request("/shape_cache/nodes"))["running"] and seen)
        assert (live["busy"], live["running"][0]["prompt_id"]) == (True, id)
        busy = stocked.refusal(MODEL, {"model_hash": folder.name})
    finally:
        (tmp_path / "go").touch()
    assert busy == (409, "The running job uses this model. Try again when it has ended.")
    assert stocked.history(id)["status"]["completed"]
    assert stocked.request(MODEL, {"model_hash": folder.name}) == {"removed": {"model_hash": folder.name}}
    assert [path.name for path in folder.iterdir()] == ["mine.txt"]
    assert stocked.request("/shape_cache/models")["models"] == []
    assert stocked.submit(job_of(warmup_runs=0, **FROZEN)).eager


def test_removal_does_not_follow_a_link_out_of_the_store(stocked, tmp_path):
    outside = shutil.copytree(bucket_file(stocked).parent, tmp_path / "outside")
    id, before = bucket_file(stocked).stem, files_under(outside)
    (stocked.store / SOME).symlink_to(outside)
    try:
        for route, body in ((MODEL, {}), (BUCKET, {"bucket_id": id})):
            status, message = stocked.refusal(route, {"model_hash": SOME, **body})
            assert (status, "is a link to another place" in message) == (409, True)
    finally:
        (stocked.store / SOME).unlink()
    assert files_under(outside) == before


def test_a_bad_request_is_refused_with_its_cause_and_changes_nothing(stocked):
    before, model = files_under(stocked.store), bucket_file(stocked).parent.name
    malformed = [
        "..",
        "../..",
        "/",
        "",
        "*",
        model.upper() + "A",
        f"{model}\n",
        f"{model}/..",
        model[:15],
        7,
        None,
        [model],
    ]
    cases = [
        *((MODEL, {"model_hash": name}, {}, 400, "model_hash must be a string of 16") for name in malformed),
        *((BUCKET, {"model_hash": model, "bucket_id": name}, {}, 400, "bucket_id must be") for name in malformed),
        (BUCKET, {"model_hash": model}, {}, 400, "The body lacks bucket_id."),
        (MODEL, {"model_hash": model, "bucket_id": SOME}, {}, 400, 'There is no field "bucket_id".'),
        (MODEL, [model], {}, 400, "must be a JSON object with model_hash"),
        *((MODEL, data, {}, 400, "The body is not JSON") for data in (b"", b"{", b"\xff\xfe\xfd", b"[" * 1000)),
        (BUCKET, bucket_file(stocked).read_bytes()[:4096], {}, 400, "more than 1024 bytes"),
        (MODEL, {"model_hash": model}, {"content_type": "text/plain"}, 415, "must be application/json"),
        (
            MODEL,
            {"model_hash": model},
            {"headers": {"Content-Encoding": "gzip"}},
            400,
            "not encoded as its headers say",
        ),
        ("/shape_cache/status?x=1", None, {}, 400, "This route takes none."),
        (MODEL, {"model_hash": SOME}, {}, 404, f"There is no model {SOME}."),
        *((f"/shape_cache/runs?last={text}", None, {}, 400, "from 1 to 200") for text in ("0", "201", "x", "-1", "")),
        ("/shape_cache/runs?prompt_id=1", None, {}, 400, "This route takes only last."),
        ("/shape_cache/runs/latest", None, {}, 400, 'must be a UUID as /prompt gives it, not "latest"'),
    ]
    for route, data, options, status, cause in cases:
        answer = stocked.refusal(route, data, **options)
        assert (answer[0], cause in answer[1]) == (status, True), (route, data, answer)
    assert stocked.refusal(f"{MODEL}?model_hash={model}")[0] in (404, 405)  # a GET changes nothing
    for route in ("/shape_cache/models", "/shape_cache/status"):
        assert stocked.refusal(route, b"{}", method="PUT")[0] in (404, 405)
    assert files_under(stocked.store) == before


def test_damaged_files_and_notes_do_not_spoil_the_list(stocked):
    folder = bucket_file(stocked).parent
    (folder / f"{SOME}.safetensors").write_bytes(b"no bucket")
    for notes in (
        b"",
        b"[]",
        b"[" * 200_000,
        b'{"labels": [1, "kept"], "hits": {"a": "b"}, "used_at": NaN, "part": 3}',
    ):
        (folder / "model.json").write_bytes(notes)
        model = only_model(stocked)
        assert model["problems"] == [f"The stored build {SOME}.safetensors is damaged (its header cannot be read)."]
        assert [bucket["hits"] for bucket in stocked.buckets(folder.name)] == [0]
    assert "kept" in model["labels"]
    assert stocked.submit(job_of()).compiled


def test_the_doctor_route(packed):
    answer = packed.request("/shape_cache/doctor")
    assert (answer["device"], answer["ok"]) == ("cpu", True)
    assert [finding["subject"] for finding in answer["findings"]] == ["torch", "compiler", "headers", "store"]


def test_every_route_is_documented():
    routes = re.findall(r'routes\.(\w+)\("(.+?)"\)', (ROOT / "nodes" / "server" / "routes.py").read_text())
    documented = re.findall(r"^\| `(\w+) (/[^`?]+)", (ROOT / "docs" / "reference" / "api.md").read_text(), re.MULTILINE)
    assert sorted((method.upper(), path) for method, path in routes) == sorted(documented)
    assert len(routes) > 5
