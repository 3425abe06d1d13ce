"""Finds the store, and opens it with the operator's settings."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from ..util.process import variable
from .config import read_config
from .local import Store
from .shared import SharedStore

log = logging.getLogger("shape_cache")

COMFYUI_STORE = "__shape_cache"  # in its user folder, where no route can write to a name that starts with "__"


def store_folder(host_default: str | os.PathLike[str] | None = None) -> Path:
    """`SHAPE_CACHE_DIR`, else the host's own folder, else the platform's cache folder."""
    if chosen := variable("SHAPE_CACHE_DIR") or host_default:
        return Path(chosen)
    from platformdirs import user_cache_path  # not at the top: ComfyUI and the WebUIs lack it, and name their own

    return user_cache_path("shape-cache", appauthor=False)


def open_store(folder: str | os.PathLike[str], max_size: str = "") -> Store:
    """A wrong setting is logged and reported with the runs. It stops no job."""
    config = read_config(Path(folder).expanduser(), max_size)
    for problem in config.problems:
        log.warning("Shape Cache: %s", problem)
    return (SharedStore if config.remote else Store)(folder, config)
