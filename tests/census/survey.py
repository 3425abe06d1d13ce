"""One warm-up job and then frozen ones, in this process. Each is compared with eager."""

import functools
import math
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
    network: str  # the name of its class
    workflow: str
    builds: int = 0  # in the warm-up
    share: float = 0.0  # compiled, in the worst job
    in_pieces: bool = False
    error: float = math.nan
    reasons: tuple[str, ...] = ()

    @property
    def is_compiled(self):
        return self.share >= 0.9

    @property
    def verdict(self):
        return "yes" + ", in pieces" * self.in_pieces if self.is_compiled else "partly" if self.share else "no"


def set_up(comfyui, *, inductor):
    os.environ["SHAPE_CACHE_MEASURE"] = "false"
    comfy_blocks.make_importable(comfyui)
    if not inductor:
        program = comfy_blocks.pack("shape_cache.compiler").Program
        comfy_blocks.pack("shape_cache.compiler.codegen.inductor").build = graph_backend.builder(program)


def survey(name, wanted=()):
    """A row for each of its workflows, or for those `wanted`. One that cannot run has the error for a reason."""
    network, rows = NETWORKS[name], []
    patcher = functools.cache(lambda: load(network))
    for workflow in [it for it in network.workflows if it in wanted and name not in wanted] or network.workflows:
        row = Row(name.partition(",")[0], workflow)
        try:
            with tempfile.TemporaryDirectory() as store:
                rows.append(_filled(row, network, patcher(), store))
        except Exception as error:
            rows.append(row._replace(reasons=(repr(error),)))
    return rows


def _filled(row, network, patcher, store):
    pack = comfy_blocks.pack
    engine, origin = pack("nodes.server.state").engine, pack("nodes.wrappers.origin").Origin(None, "model")
    engine.caches = type(engine.caches)(lambda: pack("shape_cache.store").open_store(store))
    settings = pack("shape_cache.settings").Settings(background=False, freeze_after_warmup=True)
    compiled = pack("nodes.wrappers.denoiser").compiled_clone(patcher, origin, settings)
    errors, records = [], []
    for job in (WARM_UP, *LATER):
        engine.begin()
        try:
            result = sample(network, compiled, row.workflow, job)
        finally:
            records += engine.end(succeeded=True)
        errors.append(relative_error(result, sample(network, patcher, row.workflow, job)))
    return row._replace(
        builds=sum(record.built for record in records),
        share=min((record.compiled_share for record in records), default=0.0),
        in_pieces=any(record.in_pieces for record in records),
        error=max(errors, key=lambda error: math.inf if math.isnan(error) else error),
        reasons=tuple(dict.fromkeys(reason for record in records[1:] for reason in record.reasons)),
    )
