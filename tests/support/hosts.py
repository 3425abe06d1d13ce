"""Finds the hosts to test against. Standard library only: `dev.py` uses it before anything is installed."""

import os
from pathlib import Path

from . import ROOT


def find_webui():
    """The Forge that `WEBUI_PATH` names, and its own Python. None if that is not set."""
    if not (named := os.environ.get("WEBUI_PATH")):
        return None
    folder = Path(named).absolute()
    python = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not ((folder / "backend").is_dir() and python.is_file()):
        raise SystemExit(f"WEBUI_PATH is {named}, which is no Forge with a venv.")
    return folder, python


def find_comfyui():
    """`COMFYUI_PATH`, else the install around the pack, else comfy-cli's default. None if there is none."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not (Path(named) / "main.py").is_file():
            raise SystemExit(f"COMFYUI_PATH is {named}, which has no main.py.")
        return Path(named).absolute()
    places = (*ROOT.parents[1:2], Path.home() / "comfy" / "ComfyUI", Path.home() / "Documents" / "comfy" / "ComfyUI")
    return next((place for place in places if (place / "comfy" / "model_patcher.py").is_file()), None)
