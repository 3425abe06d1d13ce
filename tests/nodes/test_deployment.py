"""Follows docs/reference/fleet.md, with two real ComfyUI servers and a real S3 server."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT
from support.buckets import answer, ids_in
from support.workflows import COMPILE, submit_checked, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.s3, pytest.mark.xdist_group("remote")]
PAGE = (ROOT / "docs" / "reference" / "fleet.md").read_text()
MAKE_KEY, SETTINGS, INPUTS, WARM, READ_ONLY, LOOK, EXPORT, IMPORT = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


def shell(folder, environment, *blocks):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    command = ["bash", "-ec", "\n".join(blocks)]
    done = subprocess.run(command, cwd=folder, env=os.environ | path | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def settings(folder, *blocks):
    lines = shell(folder, {}, *blocks, "env").splitlines()
    return dict(line.split("=", 1) for line in lines if line.startswith("SHAPE_CACHE_"))


def test_a_second_worker_with_an_empty_disk_serves_its_first_request_compiled(install, s3, tmp_path):
    builder, second, node = install(), install(), (COMPILE, json.loads(INPUTS))
    s3.files.mkdir("shape-cache")
    shell(builder.folder, {}, MAKE_KEY)
    shutil.copy(builder.folder / "signing.key", second.folder)
    (builder.folder / "workflow.json").write_text(json.dumps(workflow("wan", node)))

    environment = s3.environment("writer") | settings(builder.folder, SETTINGS)
    with builder.running(**environment):
        doctor, warm, push = WARM.splitlines()
        shell(builder.folder, environment, doctor, f"{warm} --url {builder.url}")
        builder.wait_for(lambda: not builder.request("/shape_cache/status")["store"]["remote"]["uploads"])
        assert len(s3.files.find("shape-cache")) == 1 + len(ids_in(builder.folder / "buckets")) > 1
        shell(builder.folder, environment, push, EXPORT)

    environment = s3.environment("reader") | settings(second.folder, SETTINGS, READ_ONLY)
    flags = ("--cpu", "--fp32-unet", "--verbose", "DEBUG")
    with second.running(flags, CXX=str(tmp_path / "no compiler"), **environment):
        assert not (second.folder / "buckets").exists()
        job = submit_checked(second, workflow("wan", node, size=(320, 192), batch=2, cfg=4.0))
        assert (job.compiled, job.builds, job.compiler_runs, job.run["frozen"]) == (True, 0, 0, True), job.reasons
        (run,) = json.loads(shell(second.folder, {}, LOOK.replace(":8188", f":{second.port}")))["runs"]
        assert (run["built"], run["eager_calls"], run["prompt_id"]) == (0, 0, job.id)
        routes = {name: second.request(f"/shape_cache/{name}") for name in ("status", "models", "doctor", "nodes")}
    assert routes["status"]["store"]["remote"] == {
        "url": "s3://shape-cache/production",
        "read_only": True,
        "uploads": 0,
    }
    secrets = [value for name, value in environment.items() if "KEY" in name]
    assert (len(secrets), [text for text in secrets if text in f"{routes}{second.log}{builder.log}"]) == (3, [])

    shutil.copy(builder.folder / "buckets.zip", tmp_path)
    shell(tmp_path, {"SHAPE_CACHE_DIR": "baked"}, IMPORT)
    assert ids_in(tmp_path / "baked") == ids_in(second.folder / "buckets")
    assert "comfy_kitchen" in answer(tmp_path / "baked", "show", run["model_hash"])["buckets"][0]["packages"]
