"""The WebUI's entry point. It runs every file in this folder, and takes the Script classes that it finds there."""

from modules import script_callbacks

from shape_cache_webui.options import add_options
from shape_cache_webui.script import ShapeCacheScript

__all__ = ["ShapeCacheScript"]

script_callbacks.on_ui_settings(add_options)
