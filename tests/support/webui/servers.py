"""A real WebUI on loopback, with a copy of the repository in an `extensions` folder of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.numpy import load_file

from .. import ROOT, relative_error
from ..hosts import find_webuis
from ..loopback import Loopback
from ..outcome import Outcome

HERE = Path(__file__).parent
ON, FROZEN = [True], [True, True, True, False, True]
SMALL = {"prompt": "a lighthouse", "width": 64, "height": 64, "steps": 2, "seed": 1, "sampler_name": "Euler"}
HIRES = {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "Latent", "denoising_strength": 0.7}
HIRES |= {"hr_additional_modules": ["Use same choices"]}
_OFFLINE = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1,localhost"}


def served(job):
    """In an older torch, such as Neo's, each restore says that batch 1 is built apart."""
    reasons = [reason for reason in job.run["reasons"] if "cannot make one build for every batch size" not in reason]
    assert (job.compiled, job.builds, reasons) == (True, 0, []), job.reasons
    return True


@dataclass
class Generation(Outcome):
    latents: torch.Tensor
    image: str
    parameters: str


class WebUI(Loopback):
    patience, ready = 100, "/probe/counts"

    def __init__(self, home, python, folder, *kinds):
        self.home, self.python, self.folder, self.models = home, python, folder, folder / "models"
        self.store = folder / "cache" / "shape-cache"
        for part in ("javascript", "scripts", "shape_cache", "shape_cache_webui"):
            shutil.copytree(ROOT / part, folder / "extensions" / "shape-cache" / part)
        self.probe = probe = folder / "extensions" / "the-probe" / "scripts"
        probe.mkdir(parents=True)
        for name in self.probes:
            shutil.copy(HERE / name, probe)
        shutil.copy(HERE.parent / "probe_pack" / "counting.py", probe.parent)
        subprocess.run(
            [python, HERE / self.checkpoints, self.models, *kinds], cwd=home, env=os.environ | _OFFLINE, check=True
        )
        (folder / "config.json").write_text(json.dumps(self.config()))

    @classmethod
    def installed(cls, folder):
        """In a test, which is skipped without one."""
        if cls.kind not in find_webuis():
            message = f"NO {cls.kind.upper()} FOUND: the extension was NOT tested in it. See `dev.py webui`."
            warnings.warn(message, stacklevel=1)
            pytest.skip(message)
        return cls(*find_webuis()[cls.kind], folder)

    @contextlib.contextmanager
    def running(self, **more):
        command = [
            self.python,
            "launch.py",
            *self.flags(),
            "--data-dir",
            self.folder,
            "--port",
            str(self.choose_port()),
        ]
        environment = {name: value for name, value in os.environ.items() if name != "SHAPE_CACHE_DIR"} | _OFFLINE
        environment["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=self.folder)
        environment["XDG_CACHE_HOME"] = str(self.store.parent)
        with self.started(command, self.home, environment | {"PYTHONUNBUFFERED": "1", **more}, self.ready):
            yield self

    def wait_for_builds(self, job):
        """Those that this first generation of its model has left to the worker."""
        counts = self.store / job.run["model_hash"]
        self.wait_for(lambda: any(json.loads(path.read_text())["runs"] for path in counts.glob("runs-*")))

    def is_untouched(self):
        return self.request("/probe/state") == {"models": 1, "patched": []}

    def generate(self, arguments=None, patch="", route="txt2img", scripts=(), **request):
        """`arguments` are Shape Cache's."""
        scripts = {"probe": {"args": [patch]}, **dict(scripts)} | (
            {"shape cache": {"args": arguments}} if arguments else {}
        )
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


class Forge(WebUI):
    kind, checkpoints, probes = "Forge", "forge_checkpoints.py", ("forge_probe.py",)
    built_in = ("sd_forge_lora",)  # most others install packages or download models

    def config(self):
        others = [path.name for path in (self.home / "extensions-builtin").iterdir() if path.name not in self.built_in]
        config = {"disabled_extensions": others, "live_previews_enable": False, "auto_launch_browser": "Disable"}
        return config | {"sd_model_checkpoint": "base.safetensors", "forge_preset": "all"}

    def flags(self):
        return *self._flags(), "--no-download-sd-model", "--always-cpu", "--all-in-fp32", "--use-cpu", "all"

    def _flags(self):
        skipped = "--skip-prepare-environment", "--skip-version-check", "--no-hashing"
        return *skipped, "--api", "--gradio-allowed-path", self.home


class Neo(Forge):
    kind, checkpoints, probes = "Forge Neo", "neo_checkpoints.py", ("forge_probe.py", "neo_probe.py")
    built_in = ("sd_forge_lora", "sd_forge_compile")

    def config(self):
        return super().config() | {
            "sd_model_checkpoint": "sdxl.safetensors",
            "forge_preset": "xl",
            "VERSION_UID": "PY313",
        }

    def flags(self):
        widths = "--fp32-unet", "--fp32-vae", "--fp32-text-enc"
        return *self._flags(), "--cpu", *widths, "--use-pytorch-cross-attention", "--skip-python-version-check"

    def __init__(self, *given):
        super().__init__(*given)
        self._write_gguf()

    def load(self, name):
        parts = ("text_encoder/clip_l", "text_encoder/t5", "VAE/flux") if name.startswith("flux") else ()
        modules = [str(self.models / f"{part}.safetensors") for part in parts]
        self.request("/sdapi/v1/options", {"sd_model_checkpoint": name, "forge_additional_modules": modules})

    def _write_gguf(self):
        """Flux in Q8_0. Neo's own copy of the gguf package cannot pack."""
        writer = gguf.GGUFWriter(self.models / "Stable-diffusion" / "flux.gguf", "flux")
        for key, weight in load_file(self.models / "Stable-diffusion" / "flux.safetensors").items():
            kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
            writer.add_tensor(key.removeprefix("model.diffusion_model."), gguf.quantize(weight, kind), raw_dtype=kind)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


class SDNext(WebUI):
    kind, checkpoints, probes = "SD.Next", "sdnext_checkpoints.py", ("sdnext_probe.py",)
    ready = "/probe/loaded"

    def config(self):
        quiet = {"motd": False, "autolaunch": False, "show_progress_every_n_steps": 0, "theme_type": "Standard"}
        return quiet | {"sd_model_checkpoint": "Diffusers/small", "cuda_dtype": "FP32", "offline_mode": True}

    def flags(self):
        skipped = "--skip-all", "--skip-git", "--skip-torch", "--no-hashing"
        return *skipped, "--use-cpu", "all", "--log", self.folder / "sdnext.log"
