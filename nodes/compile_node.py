"""The Compile nodes: for a model, a VAE and a ControlNet, with the same settings."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..shape_cache.errors import SettingError
from ..shape_cache.settings import CHOICES, LIMITS, Settings
from .wrappers.controlnet import compiled_controlnet
from .wrappers.denoiser import compiled_clone
from .wrappers.origin import Origin
from .wrappers.vae import compiled_vae

# In the order of the node's widgets, which saved workflows depend on: add new ones at the end.
_TOOLTIPS = {
    "dynamic": "On: one build covers every resolution, frame count and prompt length. Off: one build for each size.",
    "unbacked": "On: one build for every batch size, with or without guidance. "
    "Off: batch 1 is built apart from larger batches (with 'any size' off, each batch size is).",
    "duck_shape": "On: sizes that happen to be equal in the first job are taken to be always equal, "
    "and a job where they differ needs another build. Best left off. Acts only with 'any size'.",
    "freeze_after_warmup": "On: once this model has had its warm-up runs, nothing more is built. "
    "A job with no build runs uncompiled at once. It acts from the next job, and keeps all that is built.",
    "warmup_runs": "How many finished jobs warm the model up before freeze holds. "
    "Jobs before the switch and before a restart count. 0: with freeze on, never build.",
    "on_miss": "What a job does when it has no build and may not make one (frozen, or over max_graphs). "
    "eager: run uncompiled. error: stop with a message.",
    "max_graphs": "The most builds kept for each kind of block. Past it, new shapes follow on_miss.",
    "size_oblivious": "Experimental. On: a size of 1 is not built apart from larger sizes. Acts only with dynamic.",
    "scope": "blocks: compile each kind of repeated block once, which is quick to build. "
    "whole: compile the model as one graph.",
    "mode": "max-autotune tries more kernels: a longer build, and maybe a faster job.",
    "background": "On: a job with no build runs uncompiled at once, while another process builds for the next. "
    "Off: the job waits for its build.",
    "verify": "On: compare a build with the uncompiled block when it is first used, and drop it if they differ.",
}
# The four toggles that are not under advanced. In brackets are their names in the API.
_LABELS = {
    "dynamic": "any size (dynamic)",
    "unbacked": "any batch (unbacked)",
    "duck_shape": "tie equal sizes (duck shape)",
    "freeze_after_warmup": "freeze after warm-up",
}


class _CompileNode(io.ComfyNode):
    @classmethod
    def origin(cls, part: str) -> Origin:
        return Origin.in_prompt(cls.hidden.prompt, cls.hidden.unique_id, part)

    @classmethod
    def validate_inputs(cls, warmup_runs: int | None = None, max_graphs: int | None = None) -> bool | str:
        """In place of ComfyUI's check of these two, whose message names only the limit that was crossed."""
        given = {"warmup_runs": warmup_runs, "max_graphs": max_graphs}  # None: left out, or linked and not known yet
        try:
            Settings.named({name: value for name, value in given.items() if value is not None})
        except SettingError as error:
            return str(error)
        return True


class ShapeCacheCompile(_CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        where = "Put it between a loader and a sampler; LoRAs may come before or after it."
        return _schema("ShapeCacheCompile", "Compile", io.Model, "model", "model", where)

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(compiled_clone(model, cls.origin("model"), Settings.named(settings)))


class ShapeCacheCompileVAE(_CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        where = "Put it between a loader and any node that decodes or encodes, tiled or not."
        return _schema("ShapeCacheCompileVAE", "Compile VAE", io.Vae, "vae", "VAE", where)

    @classmethod
    def execute(cls, vae: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(compiled_vae(vae, cls.origin("vae"), Settings.named(settings)))


class ShapeCacheCompileControlNet(_CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        where = "Put it between a loader and Apply ControlNet."
        return _schema(
            "ShapeCacheCompileControlNet", "Compile ControlNet", io.ControlNet, "control_net", "ControlNet", where
        )

    @classmethod
    def execute(cls, control_net: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(compiled_controlnet(control_net, cls.origin("control_net"), Settings.named(settings)))


def _schema(node_id: str, title: str, kind: Any, name: str, noun: str, where: str) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=f"{title} (Shape Cache)",
        category="Shape Cache",
        description=f"Compiles the {noun} once for all sizes and keeps the result on disk. {where}",
        search_aliases=["torch compile", "torch.compile", "inductor"],
        inputs=[kind.Input(name, tooltip=f"The {noun} to compile."), *map(_input, _TOOLTIPS)],
        outputs=[kind.Output(tooltip=f"The same {noun}, compiled when it is used.")],
        hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        not_idempotent=True,  # its output carries its id, so ComfyUI must not serve it from another node's cache entry
    )


def _input(name: str) -> Any:
    advanced = name not in _LABELS
    common = {
        "display_name": _LABELS.get(name),
        "default": getattr(Settings, name),
        "tooltip": _TOOLTIPS[name],
        "optional": advanced,
        "advanced": advanced,
    }
    if name in LIMITS:
        return io.Int.Input(name, min=LIMITS[name][0], max=LIMITS[name][1], **common)
    if name in CHOICES:
        return io.Combo.Input(name, options=list(CHOICES[name]), **common)
    return io.Boolean.Input(name, **common)
