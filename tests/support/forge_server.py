"""A real Forge on loopback, with a copy of the repository in an `extensions` folder of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from . import ROOT, relative_error
from .loopback import Loopback
from .outcome import Outcome

HERE = Path(__file__).parent
ON = [True]
SMALL = {"prompt": "a lighthouse", "width": 64, "height": 64, "steps": 2, "seed": 1, "sampler_name": "Euler"}
_OFFLINE = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1,localhost"}
_FLAGS = ("--skip-prepare-environment", "--skip-version-check", "--no-download-sd-model", "--no-hashing", "--api")
_ON_CPU = ("--always-cpu", "--all-in-fp32", "--use-cpu", "all")


def write_checkpoints(forge, python, folder):
    subprocess.run([python, HERE / "forge_checkpoints.py", folder], cwd=forge, env=os.environ | _OFFLINE, check=True)
    return folder


@dataclass
class Generation(Outcome):
    latents: torch.Tensor
    image: str
    parameters: str


class Forge(Loopback):
    patience = 300

    def __init__(self, forge, python, folder, models):
        self.forge, self.python, self.folder, self.models = forge, python, folder, models
        self.store = folder / "cache" / "shape-cache"
        for part in ("scripts", "shape_cache", "shape_cache_webui"):
            shutil.copytree(ROOT / part, folder / "extensions" / "shape-cache" / part)
        (probe := folder / "extensions" / "the-probe" / "scripts").mkdir(parents=True)
        shutil.copy(HERE / "forge_probe.py", probe)
        shutil.copy(HERE / "probe_pack" / "counting.py", probe.parent)
        # Most built-in extensions install packages or download models.
        others = [path.name for path in (forge / "extensions-builtin").iterdir() if path.name != "sd_forge_lora"]
        config = {"disabled_extensions": others, "live_previews_enable": False, "auto_launch_browser": "Disable"}
        config |= {"sd_model_checkpoint": "base.safetensors", "forge_preset": "all"}
        (folder / "config.json").write_text(json.dumps(config))

    @contextlib.contextmanager
    def running(self):
        command = [self.python, "launch.py", *_FLAGS, *_ON_CPU, "--data-dir", self.folder, "--models-dir", self.models]
        command += ["--gradio-allowed-path", self.forge, "--port", str(self.choose_port())]
        environment = {name: value for name, value in os.environ.items() if name != "SHAPE_CACHE_DIR"} | _OFFLINE
        environment["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=self.folder)
        environment["XDG_CACHE_HOME"] = str(self.store.parent)
        with self.started(command, self.forge, environment | {"PYTHONUNBUFFERED": "1"}, "/probe/counts"):
            yield self

    def generate(self, arguments=None, patch="", route="txt2img", **request):
        """`arguments` are Shape Cache's."""
        scripts = {"probe": {"args": [patch]}} | ({"shape cache": {"args": arguments}} if arguments else {})
        before = self.request("/probe/counts")
        answer = self.request(f"/sdapi/v1/{route}", {**SMALL, **request, "alwayson_scripts": scripts})
        work = {name: count - before[name] for name, count in self.request("/probe/counts").items()}
        info, latents = json.loads(answer["info"]), torch.tensor(self.request("/probe/latents"))
        assert latents.std() > 0.01
        runs = info["extra_generation_params"].get("Shape Cache runs", [])
        return Generation(runs, **work, latents=latents, image=answer["images"][0], parameters=info["infotexts"][0])

    def checked(self, arguments=ON, **request):
        """Compared with the same generation without Shape Cache."""
        job, plain = self.generate(arguments, **request), self.generate(**request)
        assert (relative_error(job.latents, plain.latents) < 1e-4, plain.runs) == (True, [])
        return job
