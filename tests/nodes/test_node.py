"""The node's interface, its report, and what it leaves behind."""

import dataclasses
import json
import urllib.error

import pytest
import torch
from support.workflows import COMPILE, COMPILE_CONTROLNET, COMPILE_VAE, bypassed, compile_node, submit_checked, workflow

from shape_cache.settings import Settings

pytestmark = pytest.mark.comfyui


@pytest.mark.parametrize(
    ("id", "title", "link", "kind"),
    [
        (COMPILE, "Compile", "model", "MODEL"),
        (COMPILE_VAE, "Compile VAE", "vae", "VAE"),
        (COMPILE_CONTROLNET, "Compile ControlNet", "control_net", "CONTROL_NET"),
    ],
)
def test_the_inputs_their_order_and_their_defaults(server, id, title, link, kind):
    node = server.request(f"/object_info/{id}")[id]
    required, optional = node["input"]["required"], node["input"]["optional"]
    assert (node["display_name"], node["output"], required[link][0]) == (f"{title} (Shape Cache)", [kind], kind)
    assert [(name, options.get("default")) for name, (_, options) in required.items()] == [
        (link, None),
        ("dynamic", True),
        ("unbacked", True),
        ("duck_shape", False),
        ("freeze_after_warmup", False),
    ]
    assert [(name, options["default"]) for name, (_, options) in optional.items()] == [
        ("warmup_runs", 1),
        ("on_miss", "eager"),
        ("max_graphs", 8),
        ("size_oblivious", False),
        ("scope", "blocks"),
        ("mode", "default"),
        ("background", True),
        ("verify", True),
    ]
    assert all(options["tooltip"] for _, options in (required | optional).values())
    assert [options.get("display_name") for _, options in required.values()][1:] == [
        *("any size (dynamic)", "any batch (unbacked)", "tie equal sizes (duck shape)", "freeze after warm-up")
    ]
    assert all(options["advanced"] for _, options in optional.values())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_graphs", 0, "max_graphs must be a whole number from 1 to 256, not 0."),
        ("warmup_runs", 1001, "warmup_runs must be a whole number from 0 to 1000, not 1001."),
        ("on_miss", "stop", "['eager', 'error']"),
    ],
)
def test_a_setting_out_of_range_is_refused_with_its_name_and_limits(server, name, value, message):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.submit(workflow("flux", compile_node(**{name: value})))
    assert refusal.value.code == 400
    (error,) = json.load(refusal.value)["node_errors"]["model0"]["errors"]
    assert name in error["details"]
    assert message in error["message"] + error["details"]


def test_a_linked_setting_out_of_range_stops_the_node_with_its_name_and_limits(server):
    number = {"number": {"class_type": "PrimitiveInt", "inputs": {"value": 0}}}
    job = server.submit(workflow("flux", compile_node(max_graphs=["number", 0])) | number)
    assert "max_graphs must be a whole number from 1 to 256, not 0." in job.error["exception_message"]


def test_the_status_route_and_one_log_line_for_a_run(warm):
    lines = warm.log.count("Shape Cache: ")
    job = submit_checked(warm, workflow("flux", compile_node(), hires=1.5))
    measured = {name: job.run[name] for name in ("model_hash", "started_at", "wait_seconds", "compiled_seconds")}
    assert job.run == {
        **{"prompt_id": job.id, "node_id": "model0", "workflow_id": None, "state": "finished", **measured},
        **{"architecture": "Flux", "label": "flux.safetensors", "settings": dataclasses.asdict(Settings())},
        **{"frozen": False, "built": 0, "restored": 0, "queued_builds": False, "compiled_calls": 24, "eager_calls": 0},
        **{"in_pieces": False, "cancelled": False, "advice": None},
        **{"gain": None, "speed_range": None, "saved_seconds": None},
        **{"mixed_seconds": 0, "eager_seconds": 0, "activity": None, "sizes": ["256x256", "384x384"]},
        **{"timed_calls": 0, "speed": None, "peak_vram_bytes": None, "chosen_share": 1, "compiled_share": 1},
        **{"summary": "compiled, with no build", "reasons": [], "misses": []},
    }
    assert 0 < job.run["compiled_seconds"] <= job.seconds
    assert warm.log.count("Shape Cache: ") == lines + 1
    assert f"Flux (node model0, {job.run['model_hash'][:8]}): 24 calls compiled, 0 uncompiled;" in warm.log
    status = warm.request("/api/shape_cache/status")
    assert status["runs"][-1] == job.run
    model = next(model for model in status["models"] if model["model_hash"] == job.run["model_hash"])
    assert "flux.safetensors" in model["labels"]
    for bucket in model["buckets"]:
        assert (warm.store / model["model_hash"] / f"{bucket['id']}.safetensors").is_file()


def test_a_node_does_not_get_the_id_of_an_equal_one_from_comfyuis_cache(warm):
    jobs = [warm.submit(workflow("wan", compile_node(), size=(64, 64), prefix=prefix)) for prefix in ("a", "b", "a")]
    assert [job.run["node_id"] for job in jobs] == ["amodel0", "bmodel0", "amodel0"]


def test_bypassing_the_node_leaves_no_trace(warm):
    nodes = workflow("flux-finetune", ("Watch", {"strength": 0.0}), compile_node())
    before = warm.submit(bypassed(nodes))
    state = warm.request("/probe/state")
    assert state["models"]
    assert warm.submit(nodes).compiled
    assert warm.request("/probe/state") == state

    nodes["sampler"]["inputs"]["denoise"] = 0.99995  # counts as 1, but ComfyUI has not cached it
    after = warm.submit(bypassed(nodes))
    assert after.runs == []
    assert torch.equal(after.latents["save"], before.latents["save"])
