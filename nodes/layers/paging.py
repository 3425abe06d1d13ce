"""Takes back what a call has done to layers under dynamic VRAM, so that the next call is as that one was.

The call that pages a quantised layer in has its LoRA in full precision, and later ones have it rounded. A prefetched
layer that found no room adds its LoRA to one buffer, again in each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from comfy import model_prefetch
from torch import nn

from .weights import PAGED_LORAS


def rewinder(layers: Sequence[Any]) -> Callable[[], None]:
    paged = [layer for layer in layers if hasattr(layer, "_v")]
    with_lora = [layer for layer in paged if any(getattr(layer, name, None) for name in PAGED_LORAS)]
    signatures = [layer._v_signature for layer in with_lora]
    is_used_up = any(not getattr(layer, "_prefetch", {}).get("resident", True) for layer in with_lora)

    def rewind() -> None:
        if is_used_up:  # all of them: a layer that is paged in by itself may overwrite what was prefetched for another
            model_prefetch.cleanup_prefetched_modules(nn.Module(), paged)
        for layer, signature in zip(with_lora, signatures, strict=True):
            if layer._v_signature is not signature:
                layer._v_signature = None

    return rewind
