"""In ComfyUI after 0.33, a checkpoint may choose an attention function for a block."""

from __future__ import annotations

from typing import Any

from comfy.ldm.modules import attention
from torch import nn


def prefers_other_attention(block: nn.Module) -> bool:
    """Any override, and so the stand-in, would silence that choice."""
    return any(is_choice(part) and has_chosen(part) for part in block.modules())


def is_choice(part: nn.Module) -> bool:
    return isinstance(part, getattr(attention, "ComfyAttention", ()))


def has_chosen(choice: Any) -> bool:
    return bool(choice.function)
