"""Patches that a block calls in the place of its attention, or on the result.

The graph already leaves attention to live code, so these run there, and need no graph of their own. This takes
knowledge of what the block would have passed to them, and so holds for ComfyUI's own, unaltered classes only.
"""

from __future__ import annotations

import sys
from typing import Any

from comfy.ldm.flux import layers as flux
from comfy.ldm.flux import math as flux_math
from comfy.ldm.modules import attention as unet
from torch import Tensor, nn

from ...shape_cache.blocks.host.options import Attend, Visit
from ...shape_cache.blocks.patches import GROUPS, Finding

_REPLACED = ("attn1", "attn2")  # in the order of a UNet block's attention calls
_OUTPUT = "attn1_output_patch"
_WRAPPED = unet.wrap_attn(lambda: None).__code__


def without(block: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The options less these patches. Both groups are there even if empty, which saves a trace."""
    options = {**options, **{group: options.get(group, {}) for group in GROUPS}}
    if _is_unet_block(block):
        options["patches_replace"] = {k: v for k, v in options["patches_replace"].items() if k not in _REPLACED}
    elif _is_flux_block(block):
        options["patches"] = {k: v for k, v in options["patches"].items() if k != _OUTPUT}
    if _is_stock(block, unet.BasicTransformerBlock):
        # It reads its place only for patches, and a guard on that would cost a trace for each block.
        options.update(block=None, block_index=0)
    return options


def foreign_in(block: nn.Module) -> list[Finding]:
    """Another pack's attention in ComfyUI's UNet block. It may read the block's place, which a trace does not get."""
    is_foreign = _is_stock(block, unet.BasicTransformerBlock) and not _is_unet_block(block)
    return [Finding.of("a replaced attention", swapped=name) for name in _REPLACED if is_foreign]


def around(attention: Attend, block: nn.Module, options: dict[str, Any]) -> Attend:
    """What the block makes of one attention call, under the kinds of patch that this call has."""

    def replaced(visit: Visit, tensors: list[Tensor]) -> Tensor:
        patch = _replacement(visit.options, _REPLACED[visit.attention_calls])
        return patch(*tensors, _unet_options(visit)) if patch else attention(visit, tensors)

    def patched(visit: Visit, tensors: list[Tensor]) -> Tensor:
        result, options = attention(visit, tensors), visit.options.copy()
        if type(visit.block) is flux.DoubleStreamBlock:
            text = visit.kwargs["txt"] if "txt" in visit.kwargs else visit.args[1]
            options["img_slice"] = [text.shape[1], result.shape[1]]
        for patch in options["patches"][_OUTPUT]:
            result = patch(result, options)
        return result

    return attention if not are_called(block, options) else replaced if _is_unet_block(block) else patched


def are_listed(options: dict[str, Any]) -> bool:
    """For whichever block."""
    replaced = options.get("patches_replace", {})
    return bool(options.get("patches", {}).get(_OUTPUT) or any(map(replaced.get, _REPLACED)))


def are_called(block: nn.Module, options: dict[str, Any]) -> bool:
    if options.get("patches_replace") and _is_unet_block(block):
        return True
    return bool(options.get("patches", {}).get(_OUTPUT)) and _is_flux_block(block)


def _replacement(options: dict[str, Any], name: str) -> Any:
    patches, place = options["patches_replace"].get(name, {}), options.get("block")
    exact = None if place is None else (place[0], place[1], options.get("block_index", 0))
    return patches.get(exact, patches.get(place))


def _unet_options(visit: Visit) -> Any:
    """One dict for both of a block's patches: the first may leave something in it for the second."""
    block: Any = visit.block
    options = {name: value for name, value in visit.options.items() if name not in GROUPS}
    options.update(n_heads=block.n_heads, dim_head=block.d_head, attn_precision=block.attn_precision)
    return visit.state.setdefault("extra options", options)


def _is_unet_block(block: nn.Module) -> bool:
    if not (_is_stock(block, unet.BasicTransformerBlock) and _obeys_override(unet.optimized_attention)):
        return False
    return all(part is None or _is_stock(part, unet.CrossAttention) for part in (block.attn1, block.attn2))


def _is_flux_block(block: nn.Module) -> bool:
    if not (_is_stock(block, flux.DoubleStreamBlock) or _is_stock(block, flux.SingleStreamBlock)):
        return False
    return _is_from(flux.attention, flux_math) and _obeys_override(flux_math.optimized_attention)


def _obeys_override(function: Any) -> bool:
    """Some packs assign a function of their own, which leaves the graph with no attention call to run patches in."""
    return getattr(function, "__code__", None) is _WRAPPED


def _is_stock(module: Any, cls: Any) -> bool:
    """Some packs replace a class's forward for the whole process."""
    return type(module) is cls and _is_from(cls.forward, sys.modules[cls.__module__])


def _is_from(function: Any, module: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(module)
