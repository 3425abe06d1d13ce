"""The API twins of the example workflows run, with small models in the place of the downloads."""

import json

import pytest
from support import ROOT
from support.probe_pack.families import TEXT_WIDTH
from support.workflows import seeds

pytestmark = pytest.mark.comfyui


def with_small_models(nodes, video):
    small = {
        "CLIPTextEncode": ("RandomPrompt", {"tokens": 8, "width": 4096 if video else TEXT_WIDTH}),
        "VAELoader": ("SmallVAE", {"kind": "video", "width": 4} if video else {"kind": "image", "channels": 16}),
    }
    edits = {"unet_name": f"{'wan' if video else 'flux'}.safetensors", "seed": next(seeds), "steps": 2}
    edits |= {"width": 64, "height": 48, "length": 5}
    for node in nodes.values():
        inputs = {name: edits.get(name, value) for name, value in node["inputs"].items()}
        node["class_type"], node["inputs"] = small.get(node["class_type"], (node["class_type"], inputs))
    return {id: node for id, node in nodes.items() if "CLIPLoader" not in node["class_type"]}


@pytest.mark.parametrize("name", ["image", "video", "frozen-serving"])
def test_an_example_runs_compiled_and_saves_its_picture(warm, name):
    nodes = json.loads((ROOT / "docs" / "workflows" / f"{name}.json").read_text())
    for node in nodes.values():  # the loaders that are swapped out below must be right too, their files apart
        inputs = warm.request(f"/object_info/{node['class_type']}")[node["class_type"]]["input"]
        assert inputs["required"].keys() <= node["inputs"].keys() <= {*inputs["required"], *inputs.get("optional", ())}
        assert "type" not in node["inputs"] or node["inputs"]["type"] in inputs["required"]["type"][0]
    job = warm.submit(with_small_models(nodes, video=name == "video"))
    assert (job.error, job.builds, job.compiled, job.run["frozen"]) == (None, 0, True, name == "frozen-serving")
    outputs = warm.history(job.id)["outputs"]
    assert (warm.folder / "output" / outputs["10"]["images"][0]["filename"]).is_file()
    assert ("11" in outputs) == (name == "frozen-serving")
