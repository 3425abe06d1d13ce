"""The ComfyUI adapter. Imports of the pack are relative: ComfyUI does not put it on the path."""

from __future__ import annotations

import inspect
from typing import Any


def extension() -> Any:
    """Raises, for ComfyUI to log in one line, where ComfyUI is too old to import the rest, or has the pack already."""
    import comfyui_version
    from comfy import model_management, ops
    from comfy_api.latest import io

    if not (
        "advanced" in inspect.signature(io.Boolean.Input).parameters
        and "search_aliases" in inspect.signature(io.Schema).parameters
        and hasattr(ops, "uncast_bias_weight")
        and hasattr(model_management, "is_oom")
    ):
        raise RuntimeError(
            f"Shape Cache needs ComfyUI 0.33 or newer, and this is {comfyui_version.__version__}. "
            "Update ComfyUI to get the Compile nodes."
        )
    from .server.copies import give_way

    give_way()
    from .registration import ShapeCacheExtension

    return ShapeCacheExtension()
