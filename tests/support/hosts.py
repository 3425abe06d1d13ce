"""Finds the hosts to test against. Standard library only: `dev.py` uses it before anything is installed."""

import os
from pathlib import Path

from . import ROOT

WEBUIS = {"Forge Neo": "backend/quant_ops.py", "Forge": "backend/operations.py", "SD.Next": "installer.py"}


def find_webuis():
    """By kind, the installs that `WEBUI_PATH` lists, each with its own Python."""
    found = {}
    for named in filter(None, os.environ.get("WEBUI_PATH", "").split(os.pathsep)):
        folder = Path(named).absolute()
        python = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        kind = next((kind for kind, file in WEBUIS.items() if (folder / file).is_file()), None)
        if not (kind and python.is_file()):
            raise SystemExit(f"{named} is no Forge, Forge Neo or SD.Next with a venv.")
        found[kind] = folder, python
    return found


def find_comfyui():
    """`COMFYUI_PATH`, else the install around the pack, else comfy-cli's default. None if there is none."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not (Path(named) / "main.py").is_file():
            raise SystemExit(f"COMFYUI_PATH is {named}, which has no main.py.")
        return Path(named).absolute()
    places = (*ROOT.parents[1:2], Path.home() / "comfy" / "ComfyUI", Path.home() / "Documents" / "comfy" / "ComfyUI")
    return next((place for place in places if (place / "comfy" / "model_patcher.py").is_file()), None)
