"""Reads a job's size in a user's terms off the calls that ComfyUI makes, and all else that bears on their time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...shape_cache.blocks.patches import GROUPS
from ...shape_cache.buckets.workload import Workload
from ...shape_cache.warm_list import Entry
from ..attention.calls import OVERRIDE

_LARGEST_SCALE = 64  # pixels for each latent step; a VAE with more is one for sound


def of_denoiser(latent_format: Any, x: Any, context: Any, options: Any, shapes: Any = None) -> Workload | None:
    """None where the latent is no picture or video. `shapes` are those of the parts that `x` packs, video first."""
    if not (isinstance(x, Tensor) and _is_visual(latent_format)):
        return None
    shape = shapes[0] if shapes and len(shapes) > 1 else x.shape
    sides = (options or {}).get("cond_or_uncond") or [0]
    return _of_latent(
        shape,
        getattr(latent_format, "spacial_downscale_ratio", 8),
        functools.partial(_frames, latent_format),
        batch=max(x.shape[0] // len(sides), 1),
        guidance=len(set(sides)) > 1,
        prompt_tokens=context.shape[1] if isinstance(context, Tensor) and context.ndim == 3 else None,
    )


def of_vae(vae: Any, method: str, data: Any) -> Workload | None:
    latent_axes = getattr(vae, "latent_dim", 2)
    scale = vae.spacial_compression_decode()
    if not isinstance(data, Tensor) or data.ndim < 4 or latent_axes == 1 or scale > _LARGEST_SCALE:
        return None
    action = " ".join(reversed(method.split("_")))
    if method.startswith("decode"):
        frames_of = vae.upscale_ratio[0] if vae.temporal_compression_decode() else int
        return _of_latent(data.shape, scale, frames_of, batch=data.shape[0], action=action)
    *count, height, width, _ = data.shape  # ComfyUI's pictures; a video is a batch of them
    is_video = latent_axes == 3 and not getattr(vae, "not_video", False)
    frames, batch = (count[-1], 1) if is_video else (1, count[-1])
    return Workload(width, height, frames, batch, action=action)


def _of_latent(shape: Any, scale: Any, frames_of: Callable[[int], int], **more: Any) -> Workload | None:
    if len(shape) not in (4, 5) or not isinstance(scale, int):
        return None
    frames = frames_of(shape[2]) if len(shape) == 5 else 1
    return Workload(shape[-1] * scale, shape[-2] * scale, frames, **more)


def latent_shape(latent_format: Any, entry: Entry) -> list[int] | None:
    """Rounded down, as ComfyUI's empty latents are. None if the model makes nothing of that kind."""
    is_video = latent_format.latent_dimensions == 3
    if not _is_visual(latent_format) or (entry.frames > 1 and not is_video):
        return None
    lengths = itertools.takewhile(lambda count: _frames(latent_format, count) <= entry.frames, itertools.count(1))
    sides = (max(side // latent_format.spacial_downscale_ratio, 1) for side in (entry.height, entry.width))
    frames = [max(lengths, key=functools.partial(_frames, latent_format))] if is_video else []
    return [entry.batch, latent_format.latent_channels, *frames, *sides]


def _is_visual(latent_format: Any) -> bool:
    return "Audio" not in type(latent_format).__name__ and getattr(latent_format, "latent_dimensions", 2) > 1


def _frames(latent_format: Any, count: int) -> int:
    if type(latent_format).__name__.startswith("MiniMaxH3"):  # the first 2 give 5, and each further 5 give 17
        return max(5 + 17 * ((count - 2) // 5), 1)
    return (count - 1) * int(getattr(latent_format, "temporal_downscale_ratio", 1)) + 1


def setup(patcher: Any, arguments: Any, options: Any = None) -> Hashable:
    """Equal for calls on the same weights, LoRAs, load state and patches, and on inputs of the same shapes."""
    options = options or {}
    return (
        getattr(patcher, "patches_uuid", None),
        getattr(getattr(patcher, "model", None), "model_loaded_weight_memory", None),
        tuple(getattr(patcher, "object_patches", ())),
        tuple(map(_outline, arguments)),
        tuple(_outline(options.get(group)) for group in (*GROUPS, "wrappers")),
        getattr(options.get(OVERRIDE), "__qualname__", OVERRIDE in options),
    )


def _outline(value: Any, depth: int = 2) -> Hashable:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if depth and isinstance(value, dict):
        return tuple((str(name), _outline(item, depth - 1)) for name, item in value.items())
    if depth and isinstance(value, (list, tuple)):
        return tuple(_outline(item, depth - 1) for item in value)
    return value if isinstance(value, (int, type(None))) else type(value).__name__
