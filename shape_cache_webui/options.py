"""Shape Cache's section of the Settings page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gradio
from modules import shared

from shape_cache.settings import LIMITS, Settings
from shape_cache.store import store_folder


def add_options() -> None:
    def add(name: str, default: Any, label: str, note: str, *component: Any, **more: Any) -> None:
        option = shared.OptionInfo(default, label, *component, section=("shape_cache", "Shape Cache"))
        vars(option.info(note)).update(more)
        shared.opts.add_option(f"shape_cache_{name}", option)

    # A bucket is executable code, and a small limit empties the store, so no request may set these two.
    note = "empty for the platform's cache folder; use only a folder that you trust"
    add("folder", "", "Store folder", note, restrict_api=True)
    add("max_size", "", "Size limit of the store", "such as 2 GB; empty for 10 GB, 0 for none", restrict_api=True)
    add("background", Settings.background, "Build in the background", "off: a generation waits for its builds")
    limits = dict(zip(("minimum", "maximum"), LIMITS["warmup_runs"], strict=True), precision=0)
    note = "0: with freeze on, never build"
    add("warmup_runs", Settings.warmup_runs, "Generations before freeze holds", note, gradio.Number, limits)


def run_settings() -> dict[str, Any]:
    values = shared.opts.data
    return {name: values.get(f"shape_cache_{name}", getattr(Settings, name)) for name in ("background", "warmup_runs")}


def store_settings() -> tuple[Path, str]:
    """The folder and its limit. Where strangers may open the page but not install extensions, the page sets neither."""
    values = {} if getattr(shared.cmd_opts, "disable_extension_access", False) else shared.opts.data
    folder, max_size = (str(values.get(f"shape_cache_{name}") or "").strip() for name in ("folder", "max_size"))
    return store_folder(folder.strip('"')), max_size  # Windows copies a path with quotes
