"""Finds ComfyUI's patches that would run inside a block's graph."""

from __future__ import annotations

from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ...shape_cache.blocks.patches import Finding, described, listed_in, named_by_block
from ...shape_cache.blocks.wrappers import is_wrapper
from ..attention.calls import OVERRIDE
from ..quirks import attention_patches
from .layers import LAYERS


def inside_block(block: nn.Module, options: Any) -> list[Finding]:
    is_patched = isinstance(options, dict) and listed_in(options)
    listed = listed_in(attention_patches.without(block, options)) if is_patched else []
    return named_by_block(block, LAYERS, listed) + attention_patches.foreign_in(block)


def inside_model(_: nn.Module, options: Any) -> list[Finding]:
    options = options or {}
    found = [described(name, used) for name, used in listed_in(options)]
    if any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()):
        found.append("a diffusion model wrapper")
    if OVERRIDE in options:  # it may read the block index, which a whole graph never sets
        found.append("an attention override")
    return [*map(Finding, found)]


def object_patches(patcher: Any, model: nn.Module, path: str) -> list[Finding]:
    """What the patcher has swapped in the block at `path` of its diffusion model, managed layers and wrappers apart."""
    prefix, found = ".".join(filter(None, ("diffusion_model", path))) + ".", []
    for key, value in getattr(patcher, "object_patches", {}).items():
        if key == f"{prefix}forward" and is_wrapper(model.get_submodule(path), value):
            continue
        if key.startswith(prefix) and not _concerns_a_layer(model, key.split(".")[1:]):
            words = f"an object patch on {key.removeprefix(prefix)}"
            found.append(
                Finding.of(described(words, [value]) if callable(value) else words, swapped=key.removeprefix(prefix))
            )
    return found


def _concerns_a_layer(module: Any, names: list[str]) -> bool:
    for name in names:
        module = getattr(module, name, None)
        if LAYERS.manages(module):
            return True
    return False
