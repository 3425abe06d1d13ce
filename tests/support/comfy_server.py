"""A real ComfyUI server on loopback, with a copy of the pack in a `custom_nodes` folder of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from . import ROOT
from .loopback import Loopback
from .outcome import Outcome

_GGUF = "ComfyUI-GGUF"
# Inductor sets the last two in a process that has compiled. A restart must find Triton as a new shell would.
_NOT_INHERITED = ("SHAPE_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_PTXAS_PATH")


def write_checkpoints(comfyui, folder, flux_blocks=(4, 8)):
    command = [sys.executable, Path(__file__).with_name("checkpoints.py"), folder, *map(str, flux_blocks)]
    subprocess.run(command, cwd=comfyui, check=True)
    return folder


@dataclass
class Job(Outcome):
    id: str
    error: dict | None
    latents: dict  # by the id of the node that saved them
    seconds: float
    bypassed: "Job | None" = None  # these two are set by `submit_checked`
    difference: float | None = None


class Server(Loopback):
    """Each start has an empty Inductor folder. The store is `user/__shape_cache` under `folder`."""

    def __init__(self, comfyui, folder, models, pack_name="shape-cache", archive=None, peers=()):
        self.comfyui, self.folder, self.models = comfyui, folder, models
        self.store = folder / "user" / "__shape_cache"
        self.pack = pack = folder / "custom_nodes" / pack_name
        if archive:
            shutil.unpack_archive(archive, pack)
        else:
            for part in ("nodes", "shape_cache"):
                shutil.copytree(ROOT / part, pack / part)
            shutil.copy(ROOT / "__init__.py", pack)
        shutil.copytree(Path(__file__).with_name("probe_pack"), folder / "custom_nodes" / "probe_pack")
        for peer in peers:
            shutil.copytree(peer, folder / "custom_nodes" / peer.name)
        self.has_gguf = (comfyui / "custom_nodes" / _GGUF).is_dir()
        if self.has_gguf:
            shutil.copytree(comfyui / "custom_nodes" / _GGUF, folder / "custom_nodes" / _GGUF)

    @contextlib.contextmanager
    def running(self, flags=("--cpu", "--fp32-unet", "--fp32-vae"), **environment):
        command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(self.choose_port())]
        command += ["--base-directory", self.folder, "--models-directory", self.models, "--disable-api-nodes"]
        command += ["--database-url", "sqlite:///:memory:", "--use-pytorch-cross-attention", *flags]
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        environment = {**inherited, "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=self.folder), **environment}
        self._inductor = Path(environment["TORCHINDUCTOR_CACHE_DIR"])
        with self.started(command, self.comfyui, environment, "/system_stats"):
            yield self

    def graphs_on_disk(self):
        """The modules that Inductor has generated, for the server or for a worker."""
        return sum("def call(" in path.read_text() for path in self._inductor.glob("**/??/*.py"))

    def wait_for_builds(self):
        self.wait_for(lambda: not self.request("/shape_cache/nodes")["background"])

    def refusal(self, route, data=None, **options):
        """The status and the message of a request that must fail. `data` is bytes, or goes as JSON."""
        try:
            self.fetch(route, data if isinstance(data, bytes | None) else json.dumps(data).encode(), **options)
        except urllib.error.HTTPError as error:
            is_json = error.headers.get_content_type() == "application/json"
            return error.code, json.load(error)["error"] if is_json else None
        raise AssertionError(f"{route} was not refused")

    def queue(self, workflow):
        return self.request("/prompt", {"prompt": workflow})["prompt_id"]

    def history(self, id):
        """Waits until the prompt has ended."""
        self.wait_for(lambda: self.request(f"/probe/ended/{id}"))
        return self.request(f"/history/{id}")[id]

    def buckets(self, model_hash):
        """As the panel lists them."""
        (model,) = (item for item in self.request("/shape_cache/models")["models"] if item["model_hash"] == model_hash)
        return [bucket for entry in model["policies"] for bucket in entry["buckets"]]

    def submit(self, workflow):
        before = self.request("/probe/counts")
        id = self.queue(workflow)
        history = self.history(id)
        messages = dict(history["status"]["messages"])
        times = [message["timestamp"] for message in messages.values()]
        runs = self._runs_of(id)
        work = {name: count - before[name] for name, count in self.request("/probe/counts").items()}
        if not any(node["inputs"].get("background") for node in workflow.values()):
            # Only a test that names the setting expects a job to leave a build to a worker.
            unasked = [run["reasons"] for run in runs if run["queued_builds"] and run["eager_calls"]]
            assert not unasked, unasked
        return Job(
            id=id,
            error=messages.get("execution_error") or messages.get("execution_interrupted"),
            latents={
                node: load_file(self.folder / "output" / output["latents"][0]["filename"])["latent_tensor"]
                for node, output in history["outputs"].items()
                if "latents" in output
            },
            runs=runs,
            seconds=(max(times) - min(times)) / 1000,
            **work,
        )

    def _runs_of(self, id):
        try:
            return self.request(f"/shape_cache/runs/{id}")["runs"]
        except urllib.error.HTTPError as error:
            assert error.code == 404  # noqa: PT017 (the prompt had no run)
            return []

    def submit_all(self, workflows):
        """Queues them at once, and waits until all have succeeded."""
        ids = list(map(self.queue, workflows))
        self.history(ids[-1])
        history = self.request("/history")
        assert all(history[id]["status"]["completed"] for id in ids)

    def memory_after_freeing(self):
        """As after "Free model and node cache" and "Clear history". ComfyUI frees between two jobs, hence the two."""
        self.request("/free", {"unload_models": True, "free_memory": True})
        latent = {"class_type": "EmptyLatentImage", "inputs": {"width": 16, "height": 16, "batch_size": 1}}
        save = {"class_type": "SaveLatent", "inputs": {"samples": ["latent", 0], "filename_prefix": "latent"}}
        self.submit_all([{"latent": latent, "save": save}] * 2)
        self.request("/history", {"clear": True})
        return self.request("/probe/memory")
