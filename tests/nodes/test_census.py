"""The census runs, on the networks that need an object opened, a weight read, or the batch observed."""

import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.comfyui, pytest.mark.xdist_group("census")]


def test_one_warm_up_traces_them_for_every_size_batch_and_guidance(comfyui):
    command = [sys.executable, "-m", "census", "LTXAVModel", "MiniMaxH3Model", "Anima", "QwenImageTransformer2DModel"]
    output = subprocess.run(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [line.split(" | ") for line in output.splitlines()[2:] if line.startswith("|")]
    assert [row[1:3] for row in rows] == [["yes", "100%"]] * 10, output
    assert "Of 57 networks, 4 are compiled" in output
