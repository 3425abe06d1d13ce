"""One warm-up job and then frozen ones, in this process. Each is compared with eager."""

import os
import tempfile
from typing import NamedTuple

from support import comfy_blocks, graph_backend, relative_error
from support.probe_pack.networks import NETWORKS
from support.probe_pack.networks.network import Job, load, sample

WARM_UP = Job()
LATER = (
    Job(guidance=3.0),
    Job(height=16, width=20, frames=4, tokens=18),
    Job(batch=2, height=24, width=16, frames=5, tokens=7, guidance=3.0),
)


class Row(NamedTuple):
    network: str
    workflow: str
    builds: int  # in the warm-up
    share: float  # compiled, in the worst job
    error: float
    reasons: list[str]

    @property
    def verdict(self):
        return "yes" if self.share >= 0.9 else "partly" if self.share > 0 else "no"


def set_up(comfyui, *, inductor):
    os.environ["SHAPE_CACHE_MEASURE"] = "false"
    comfy_blocks.make_importable(comfyui)
    if not inductor:
        program = comfy_blocks.pack("shape_cache.compiler").Program
        comfy_blocks.pack("shape_cache.compiler.codegen.inductor").build = graph_backend.builder(program)


def survey(name):
    network = NETWORKS[name]
    patcher = load(network)
    for workflow in network.workflows:
        with tempfile.TemporaryDirectory() as store:
            yield Row(name, workflow, *_jobs(network, patcher, workflow, store))


def _jobs(network, patcher, workflow, store):
    pack = comfy_blocks.pack
    engine, origin = pack("nodes.server.state").engine, pack("nodes.wrappers.origin").Origin(None, "model")
    engine.caches = type(engine.caches)(lambda: pack("shape_cache.store").open_store(store))
    settings = pack("shape_cache.settings").Settings(background=False, freeze_after_warmup=True)
    compiled = pack("nodes.wrappers.denoiser").compiled_clone(patcher, origin, settings)
    errors, records = [], []
    for job in (WARM_UP, *LATER):
        engine.begin()
        result = sample(network, compiled, workflow, job)
        records += engine.end(succeeded=True)
        errors.append(relative_error(result, sample(network, patcher, workflow, job)))
    reasons = list(
        dict.fromkeys(
            reason for record in records for reason in record.reasons if "Freeze is on, but this" not in reason
        )
    )
    share = min((record.compiled_share for record in records), default=0.0)
    return sum(record.built for record in records), share, max(errors), reasons
