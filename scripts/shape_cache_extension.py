"""The WebUI's entry point. It runs every file in this folder, and takes the Script classes that it finds there."""

import logging

from modules import script_callbacks

from shape_cache_webui.options import add_options
from shape_cache_webui.script import ShapeCacheScript, end_unfinished

__all__ = ["ShapeCacheScript"]

# The WebUIs show only their own logs, and others' errors.
_log = logging.getLogger("shape_cache")
_log.handlers, _log.propagate = [logging.StreamHandler()], False
_log.setLevel(logging.INFO)

script_callbacks.on_ui_settings(add_options)
if hasattr(script_callbacks, "on_after_process"):  # SD.Next's
    script_callbacks.on_after_process(end_unfinished)
