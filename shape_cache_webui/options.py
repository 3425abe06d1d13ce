"""Shape Cache's section of the Settings page."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

import gradio
from modules import shared

from shape_cache.errors import SettingError
from shape_cache.settings import LIMITS, Settings
from shape_cache.store import store_folder

# A bucket is executable code, and a small limit empties the store, so no API request may set these two.
_accepted = {"folder": "", "max_size": ""}


def add_options() -> None:
    def add(name: str, default: Any, label: str, note: str, *component: Any, **more: Any) -> None:
        option = shared.OptionInfo(default, label, *component, section=("shape_cache", "Shape Cache"))
        vars(option.info(note)).update(more)
        shared.opts.add_option(f"shape_cache_{name}", option)

    _accept()
    guarded = {"restrict_api": True, "onchange": _accept_from_page}
    note = "empty for the platform's cache folder; use only a folder that you trust"
    add("folder", "", "Store folder", note, **guarded)
    add("max_size", "", "Size limit of the store", "such as 2 GB; empty for 10 GB, 0 for none", **guarded)
    add("background", Settings.background, "Build in the background", "off: a generation waits for its builds")
    limits = dict(zip(("minimum", "maximum"), LIMITS["warmup_runs"], strict=True), precision=0)
    note = "0: with freeze on, never build"
    add("warmup_runs", Settings.warmup_runs, "Generations before freeze holds", note, gradio.Number, limits)


def run_settings() -> dict[str, Any]:
    values = shared.opts.data
    return {name: values.get(f"shape_cache_{name}", getattr(Settings, name)) for name in ("background", "warmup_runs")}


def store_settings() -> tuple[Path, str]:
    """The folder and its limit."""
    from shape_cache.compiler.versions import cache_folder  # only under a torch that can run the engine

    chosen = _accepted["folder"].strip('"')  # Windows copies a path with quotes
    return store_folder(chosen or cache_folder("shape-cache")), _accepted["max_size"]


def keep_store(overrides: dict[str, Any]) -> None:
    """SD.Next would take a request's own settings for these two, and might save them."""
    for name in _accepted:
        overrides.pop(f"shape_cache_{name}", None)


def _accept() -> None:
    """Not where strangers may open the page and, for the same reason, may not install extensions."""
    if not getattr(shared.cmd_opts, "disable_extension_access", False):
        _accepted.update({name: str(shared.opts.data.get(f"shape_cache_{name}") or "").strip() for name in _accepted})


def _accept_from_page() -> None:
    """The route for options ignores `restrict_api`, but undoes a change whose callback raises."""
    if not any(frame.f_globals.get("__name__") == "gradio.utils" for frame, _ in traceback.walk_stack(None)):
        raise SettingError("Shape Cache's store can be set only on the Settings page, or in the environment.")
    _accept()
