"""ComfyUI's entry point."""

from typing import Any


def comfy_entrypoint() -> Any:
    # Imported here, because tools such as pytest import this file with no ComfyUI around it.
    from .nodes import extension

    return extension()
