"""The Warm-up node, which builds what a list of sizes needs before any job asks for it."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from comfy import model_management, sample, utils
from comfy_api.latest import io

from ..shape_cache.errors import Miss, WarmListError
from ..shape_cache.runtime.warm_up import warm_entry
from ..shape_cache.util.digest import digest
from ..shape_cache.warm_list import GUIDANCE, Entry, read_entries, result_lines
from .host import COMFYUI
from .quirks import workloads
from .server.state import engine

_TOOLTIPS = {
    "sizes": "Such as 1024x1024, 832x1216, or with frames 1280x720x81; one a line, or with commas. "
    "A range is min..optimal..max. # starts a comment.",
    "batches": "Batch sizes, such as 1, 2 or 1..4. Each size is warmed at each.",
    "frames": "Frame counts for the sizes that name none, such as 33, 81. Empty for pictures.",
    "favourites": "Sizes that get an exact, tuned build of their own, for this prompt length and these batches.",
}


class ShapeCacheWarmUp(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def text(name: str, default: str = "", **options: Any) -> Any:
            return io.String.Input(name, default=default, tooltip=_TOOLTIPS[name], **options)

        guidance = "on: as with a cfg above 1, which runs the negative prompt too. both: each way."
        return io.Schema(
            node_id="ShapeCacheWarmUp",
            display_name="Warm-up (Shape Cache)",
            category="Shape Cache",
            description="Builds what is missing for a list of sizes, even on a frozen model, and says which are "
            "covered. Connect it like a sampler.",
            inputs=[
                io.Model.Input("model", tooltip="The model as the sampler gets it, after a Compile node."),
                io.Conditioning.Input("positive", tooltip="A prompt like those that jobs will have."),
                text("sizes", "1024x1024", multiline=True),
                text("batches", "1", optional=True),
                text("frames", optional=True),
                io.Combo.Input("guidance", options=list(GUIDANCE), default="off", optional=True, tooltip=guidance),
                text("favourites", optional=True),
                io.Conditioning.Input(
                    "negative", optional=True, tooltip="For guidance. Else the positive one is used."
                ),
                io.Vae.Input("vae", optional=True, tooltip="From a Compile VAE node, to warm its decoder too."),
            ],
            outputs=[io.String.Output("report", display_name="report", tooltip="Each entry's result, as JSON.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(
        cls, sizes: Any = None, batches: Any = None, frames: Any = None, favourites: Any = None
    ) -> bool | str:
        try:  # None: left out, or linked and not known yet. `execute` reads them all again.
            read_entries(sizes or "16x16", batches or "", frames or "", favourites=favourites or "")
        except WarmListError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """ComfyUI must not answer "covered" from its cache once a bucket has gone."""
        return digest([entry.id for entry in engine.caches.store.entries()])

    @classmethod
    def execute(cls, model: Any, positive: Any, negative: Any = None, vae: Any = None, **lists: Any) -> io.NodeOutput:
        entries = read_entries(**lists)
        step = functools.partial(_step, model, positive, negative or positive, vae)
        bar, results = utils.ProgressBar(len(entries)), list[dict[str, Any]]()
        with (
            engine.joining() as job,  # for all Compile nodes, since a ControlNet's comes in through the prompt
            engine.warm_ups.following(job, cls.hidden.unique_id, lists, results, len(entries)) as progress,
        ):
            for number, entry in enumerate(entries, 1):
                model_management.throw_exception_if_processing_interrupted()
                progress.number, progress.entry = number, str(entry)
                results.append(warm_entry(job, entry, step, COMFYUI.process))
                bar.update(1)
        shown = {"shape_cache_warm_up": results, "text": ["\n".join(result_lines(results))]}
        return io.NodeOutput(json.dumps(results), ui=shown)


def _step(model: Any, positive: Any, negative: Any, vae: Any, entry: Entry) -> None:
    """One step of the stock sampler, so that the blocks get just what a job would give them."""
    shape = workloads.latent_shape(model.get_model_object("latent_format"), entry)
    if shape is None:
        raise Miss(f"this model makes no {'video' if entry.frames > 1 else 'picture'}")
    latent = torch.zeros(shape)
    noise, cfg = sample.prepare_noise(latent, 0), 2.0 if entry.guidance else 1.0
    result = sample.sample(model, noise, 1, cfg, "euler", "simple", positive, negative, latent, disable_pbar=True)
    if vae is not None:
        vae.decode(result)
