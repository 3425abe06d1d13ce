"""In ComfyUI after 0.33, a checkpoint may choose an attention function for a block."""

from __future__ import annotations

from typing import Any

from comfy.ldm.modules import attention
from torch import nn

from ...shape_cache.blocks.patches import Finding


def chosen_in(block: nn.Module) -> list[Finding]:
    """Any override, and so the stand-in, would silence that choice."""
    paths = (path for path, part in block.named_modules() if is_choice(part) and has_chosen(part))
    return [Finding.of("the checkpoint's own attention", paths=path) for path in paths]


def is_choice(part: nn.Module) -> bool:
    return isinstance(part, getattr(attention, "ComfyAttention", ()))


def has_chosen(choice: Any) -> bool:
    return bool(choice.function)
