"""Finds ComfyUI's patches that would run inside a block's graph."""

from __future__ import annotations

from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ..shape_cache.call import Call
from ..shape_cache.host import Host
from ..shape_cache.patches import described, listed_in, named_by_block, on_modules
from . import attention, attention_patches


def inside_block(call: Call) -> list[str]:
    is_patched = isinstance(call.options, dict) and listed_in(call.options)
    named = named_by_block(call, listed_in(attention_patches.without(call)) if is_patched else [])
    return on_modules(call) + named + attention_patches.foreign_in(call)


def inside_model(call: Call) -> list[str]:
    options = call.options or {}
    found = on_modules(call) + [described(name, used) for name, used in listed_in(options)]
    if any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()):
        found.append("a diffusion model wrapper")
    if attention.OVERRIDE in options:  # it may read the block index, which a whole graph never sets
        found.append("an attention override")
    return found


def object_patch(patcher: Any, model: nn.Module, path: str, host: Host) -> str | None:
    """What the patcher has swapped in the block at `path` of its diffusion model, managed layers apart."""
    prefix = ".".join(filter(None, ("diffusion_model", path))) + "."
    for key in getattr(patcher, "object_patches", ()):
        if key.startswith(prefix) and not _concerns_a_layer(model, key.split(".")[1:], host):
            return f"an object patch on {key.removeprefix(prefix)}"
    return None


def _concerns_a_layer(module: Any, names: list[str], host: Host) -> bool:
    for name in names:
        module = getattr(module, name, None)
        if host.manages(module):
            return True
    return False
