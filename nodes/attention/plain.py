"""ComfyUI's PyTorch attention with no mask and no override, which is all but a change of shape around one call."""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any

from comfy import ops
from comfy.ldm.modules import attention
from torch import Tensor
from torch.nn import functional

from ...shape_cache.blocks import stock
from ...shape_cache.blocks.attention_calls import POSITIONAL, read
from ...shape_cache.blocks.promises import promised
from ...shape_cache.compiler import Inline, Site
from ...shape_cache.compiler.opaque import Layout, written
from ...shape_cache.compiler.rewrites import strided_view
from .calls import OVERRIDE

_UNREAD = {"attn_precision", "transformer_options", "low_precision_attention"}
_SDPA = "scaled_dot_product_attention"


def code_of_calls() -> list[stock.Place]:
    names = ("optimized_attention", "attention_pytorch", "_reshape_qkv_to_heads")
    places = [*((attention, name) for name in names), (ops, _SDPA), (functional, _SDPA)]
    return [place for place in places if hasattr(*place)]


def inline(site: Site, options: dict[str, Any]) -> Inline | None:
    name, arguments = read(site.target)
    given = {POSITIONAL[key] if isinstance(key, int) else key: (kind, value) for key, kind, value in arguments}
    tensors = [given.pop(key, None) for key in ("q", "k", "v")]
    heads, has_heads, keeps_heads = (given.pop(key, (None, None))[1] for key in ("heads", *POSITIONAL[-2:]))
    is_plain = given.pop("mask", ("value", None)) == ("value", None) and given.keys() <= _UNREAD
    if OVERRIDE in options or not is_plain or tensors != [("tensor", index) for index in range(3)]:
        return None
    if not (_is_stock_pytorch(getattr(attention, name)) and _is_torchs_kernel()):
        return None
    batch, qkv = site.sizes[0], [f"{site.input}[{index}]" for index in range(3)]
    if not has_heads:
        width = site.sizes[3] if keeps_heads else f"({site.sizes[2]}) // {heads}"
        qkv = [_split(tensor, layout, batch, heads, width) for tensor, layout in zip(qkv, site.layouts, strict=True)]
    function = f"(comfy_ops.{_SDPA} if {batch} <= comfy_attention.SDP_BATCH_LIMIT else in_parts)"
    return Inline.of(
        f"attended = {function}({', '.join(qkv)})",
        f"{site.input}.clear()",
        f"{site.result} = {_as_promised(site, heads, keeps_heads=bool(keeps_heads))}",
        "del attended",
        comfy_ops=ops,
        comfy_attention=attention,
        in_parts=_in_parts,
        promised=promised,
        strided_view=strided_view,
    )


def _split(tensor: str, layout: Layout | None, batch: str, heads: int, width: str) -> str:
    """As [batch, heads, tokens, width]. From [batch, tokens, features] that takes one step."""
    general = f"{tensor}.reshape({batch}, -1, {heads}, {width}).transpose(1, 2)"
    if layout is None or len(layout.sizes) != 3 or layout.sizes[0] != batch:  # as SD3's values, whose heads are apart
        return general
    (_, tokens, features), (outer, middle, inner) = layout
    sizes, strides = (batch, str(heads), tokens, width), (outer, f"({width}) * ({inner})", middle, inner)
    view = f"strided_view({tensor}, {written(sizes)}, {written(strides)}, 0)"
    return f"({view} if {features} == {heads} * ({width}) else {general})"


def _as_promised(site: Site, heads: int, *, keeps_heads: bool) -> str:
    """Attention's kernels mostly write token by token, and only otherwise is joining the heads a copy."""
    promise = f"sites[{site.number}], {site.shape}, attended.device"
    if keeps_heads:
        return f"promised(attended, {promise})"
    outer, features, _ = strides = Layout.contiguous(site.sizes).strides
    is_by_token = f"attended.stride() == {written([outer, f'{features} // {heads}', features, '1'])}"
    view = f"strided_view(attended, {site.shape}, {written(strides)}, 0)"
    return f"{view} if {is_by_token} else promised(attended.transpose(1, 2).flatten(2), {promise})"


def _in_parts(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """ComfyUI then joins the heads, whatever it is asked."""
    heads = q.shape[1]
    return attention.attention_pytorch(q, k, v, heads, skip_reshape=True).unflatten(2, (heads, -1)).transpose(1, 2)


def _is_torchs_kernel() -> bool:
    """Whose result has the promised sizes, dtype and device, so that only its strides need a look."""
    return stock.is_stock(ops, _SDPA) and type(getattr(functional, _SDPA)) is BuiltinFunctionType


def _is_stock_pytorch(function: Any) -> bool:
    inner = getattr(function, "__wrapped__", None)
    helper = getattr(attention, "_reshape_qkv_to_heads", inner)
    return (
        all(getattr(item, "__globals__", None) is vars(attention) for item in (function, inner, helper))
        and getattr(inner, "__name__", None) == "attention_pytorch"
        and getattr(function, "container_function", None) is None
    )
