"""Runs in a build worker, before the rest of ComfyUI is imported there."""

from __future__ import annotations

from typing import Any


def take_flags(flags: dict[str, Any]) -> None:
    """The server's flags choose the device and the attention function when ComfyUI's modules are imported."""
    from comfy import cli_args

    vars(cli_args.args).update(flags)
