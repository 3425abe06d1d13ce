"""The census runs, on networks that need an object opened, a weight read, the batch observed or a branch avoided."""

import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("census")]
WORKFLOWS = [
    "LTX-2 from an image",
    "MiniMax H3 from a start frame",
    "Anima",
    "Qwen-Image-Edit 2511",
    "Wan S2V, extended",
]


def test_one_warm_up_traces_them_for_every_size_batch_and_guidance(comfyui):
    command = [sys.executable, "-m", "census", "--processes=1", *WORKFLOWS]
    output = subprocess.run(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = dict(line.strip("| ").split(" | ")[:3:2] for line in output.splitlines()[2:] if line.startswith("|"))
    assert rows == dict.fromkeys(WORKFLOWS, "100%") | {"Wan S2V, extended": "91%"}, output  # its audio is in no block
    assert "Of 57 networks, 5 are compiled" in output
