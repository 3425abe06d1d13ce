"""The extension without a WebUI around it."""

import html
import re
import sys
import types

import pytest
import torch
from support.pipelines import made, stable_diffusion
from torch import nn

from shape_cache_webui import forge, forge_attention, status
from shape_cache_webui.extension import Extension

pytestmark = pytest.mark.xdist_group("test_flux")
CPU, SMALL = torch.device("cpu"), {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
MARKUP = "<img src=x onerror=alert(1)>"


def text_of(extension):
    return html.unescape(re.sub("<[^>]+>", " ", extension.html("a WebUI", CPU).partition("shape-cache-copy")[0]))


def test_a_pipeline_is_routed_only_during_a_generation_and_the_status_says_what_to_do(store):
    """As in SD.Next."""
    extension, pipeline = Extension(lambda: (store, "")), made(stable_diffusion)
    pipeline.register_to_config(_name_or_path=MARKUP)
    assert "No generation has used Shape Cache" in text_of(extension)
    for ending, words in (
        ({"succeeded": True}, "not compiled"),
        ({"succeeded": False, "cancelled": True}, "cancelled"),
    ):
        assert extension.sample(pipeline, True, {"freeze_after_warmup": True, "warmup_runs": 0})
        pipeline("a secret", **SMALL)
        (run,) = extension.end(**ending)
        assert (run["eager_calls"] > 0, any("forward" in vars(part) for part in pipeline.unet.modules())) == (
            True,
            False,
        )
        assert f"Last run: {words}" in text_of(extension)
    assert ("run it once with freeze off" in text_of(extension), MARKUP in text_of(extension)) == (True, True)
    page = extension.html("a WebUI", CPU)
    assert ("<img" in page, "secret" in page, "Job: cancelled" in page) == (False, False, True)


def test_a_model_of_another_webui_gets_one_message(store, caplog):
    extension = Extension(lambda: (store, ""))
    assert [extension.sample(nn.Linear(1, 1), True, {}) for _ in range(2)] == [False, False]
    message = "it needs Forge, Forge Neo or a WebUI on diffusers"
    assert (caplog.text.count(message), message in text_of(extension)) == (1, True)


def test_a_model_that_neos_script_has_compiled_is_left_to_it(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "backend.operations", types.ModuleType("backend.operations"))
    model = types.SimpleNamespace(apply_model=print, _orig_apply_model=print, _torch_compile_config=("dynamic",))
    extension, objects = Extension(lambda: (store, "")), types.SimpleNamespace(unet=types.SimpleNamespace(model=model))
    assert not extension.sample(types.SimpleNamespace(forge_objects=objects), True, {})
    assert "Torch Compile has compiled this model. Set its preset to Disable." in text_of(extension)


@pytest.mark.parametrize(
    ("ratio", "shape", "words"),
    [
        (8, (2, 4, 104, 152), "1216x832"),
        (16, (4, 128, 52, 76), "1216x832, batch 2"),
        ((lambda frames: 4 * frames - 3, 8, 8), (2, 16, 21, 60, 104), "832x480, 81 frames"),
        ((lambda frames: 4 * frames - 3, 8, 8), (2, 16, 1, 128, 128), "1024x1024"),
    ],
)
def test_sizes_follow_the_vae(ratio, shape, words):
    options = {"transformer_options": {"cond_or_uncond": [0, 1]}}
    assert str(forge.workload(ratio, (torch.empty(shape, device="meta"),), options)) == words


def test_a_networks_attention_is_whatever_has_its_name_when_the_graph_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "backend.nn.some", network := types.ModuleType("backend.nn.some"))
    monkeypatch.setattr("shape_cache.blocks.attention_calls.opaque", lambda _, *promise: promise)
    q, options = torch.randn(1, 2, 5, 8), {"sigmas": 1}
    found = forge_attention.substitute(network.__name__, "attention_function", None)
    target, tensors, shape, _ = found.function(
        network.__name__, "", q, q, q, 2, skip_reshape=True, transformer_options={}
    )
    attend, network.attention_function = forge_attention.caller(target), lambda *args, **kwargs: (args[3:], kwargs)
    given = attend(types.SimpleNamespace(options=options), tensors)
    assert (shape, given) == ([1, 5, 16], ((2,), {"skip_reshape": True, "transformer_options": options}))


def test_a_build_is_shown_with_its_time_left():
    build = {"time_left": "under 45 s left", "region": MARKUP, "number": 2, "regions": 3}
    shown = status.builds_html(
        [build | {"seconds": 1.0}, build | {"seconds": None}], [{"activity": build}, {"activity": None}]
    )
    words = f": under 45 s left · {html.escape(MARKUP)}, part 2 of 3"
    assert re.findall("<p>(.*?)</p>", shown) == [
        it + words for it in ("Building in the background", "Waiting to build", "Building")
    ]
