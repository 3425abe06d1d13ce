"""ComfyUI's entry point."""

from typing import Any

# Not `web` in [tool.comfy]: help pages are looked up by the folder's name, which is what this one is served under.
WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    # Imported here, because tools such as pytest import this file with no ComfyUI around it.
    from .nodes import extension

    return extension()
