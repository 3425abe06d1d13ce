import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.comfy_server import Server

pytestmark = pytest.mark.comfyui


def test_a_comfyui_that_is_too_old_starts_and_logs_one_clear_message(tmp_path):
    if not (old := os.environ.get("COMFYUI_OLD_PATH")):
        pytest.skip("An old ComfyUI was NOT tested. Set COMFYUI_OLD_PATH to an install of 0.3.64.")
    Server(Path(old), tmp_path, None)
    flags = ["--cpu", "--quick-test-for-ci", "--disable-api-nodes", "--database-url", "sqlite:///:memory:"]
    command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--base-directory", tmp_path, *flags]
    log = subprocess.run(
        command, cwd=old, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    (line,) = (line for line in log.splitlines() if "Shape Cache" in line)
    assert "Shape Cache needs ComfyUI 0.33 or newer, and this is 0.3." in line
    assert "shape-cache/" not in log  # no traceback through the pack
