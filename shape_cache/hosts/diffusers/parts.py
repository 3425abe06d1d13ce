"""Finds the models in a pipeline."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from ...compiler.modules import is_compiled
from ...errors import ShapeCacheError
from ...runtime.routing import Part
from .host import DIFFUSERS

_NAMES = {
    "model": r"(\w+_)?(transformer|unet|prior)(_\w+)?|decoder",
    "vae": r"(\w+_)?(vae|vqvae|movq)",
    "control_net": r"controlnet",
}
_TEXT = re.compile("text|image_encoder")


def is_pipeline(value: Any) -> bool:
    bases = (base for base in type(value).__mro__ if base.__module__.startswith("diffusers."))
    return any(base.__name__ in ("DiffusionPipeline", "ModularPipeline") for base in bases)


def parts_of(pipeline: Any, *, vae: bool = False, controlnet: bool = False) -> list[Part]:
    """The denoisers come last."""
    modules = {name: value for name, value in vars(pipeline).items() if isinstance(value, nn.Module)}
    label, parts = getattr(pipeline, "name_or_path", None), []
    wanted = [("vae", "VAE")] * vae + [("control_net", "ControlNet")] * controlnet + [("model", "transformer or UNet")]
    for kind, words in wanted:
        names = [name for name in modules if re.fullmatch(_NAMES[kind], name) and not _TEXT.search(name)]
        if not names:
            raise ShapeCacheError(
                f"This {type(pipeline).__name__} has no {words}. Its models are {', '.join(modules) or 'not loaded'}; "
                "shape_cache.compile also takes one of them."
            )
        for name in names:
            if any(map(is_compiled, modules[name].modules())):
                raise ShapeCacheError(f"torch.compile has been applied to the pipeline's {name}. Leave that out.")
            members = getattr(modules[name], "nets", [modules[name]])  # of a MultiControlNetModel
            parts += [Part(module, DIFFUSERS, kind, label and str(label)) for module in members]
    return list({part.module: part for part in parts}.values())
