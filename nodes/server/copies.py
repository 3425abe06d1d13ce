"""A second copy of the pack would take over the nodes, while the first still answered the page."""

from __future__ import annotations

from pathlib import Path

import nodes

_PACK = Path(__file__).absolute().parents[2]


def installed() -> list[str]:
    """The folders of the copies that ComfyUI has come to so far."""
    folders = map(Path, nodes.LOADED_MODULE_DIRS.copy().values())
    return [folder.name for folder in folders if (folder / "shape_cache" / "settings.py").is_file()]


def twice() -> tuple[str, str] | None:
    """What is wrong, and the fix."""
    names = installed()
    text = f"Shape Cache is installed more than once, as {' and '.join(names)}"
    return (text, "keep only one of them in custom_nodes, and restart") if len(names) > 1 else None


def give_way() -> None:
    """Raises in a later copy, whose scripts the page then does not get."""
    if "ShapeCacheCompile" in nodes.NODE_CLASS_MAPPINGS and (problem := twice()):
        nodes.EXTENSION_WEB_DIRS.pop(_PACK.name, None)
        raise RuntimeError(f"{problem[0]}, so {_PACK.name} is left out; {problem[1]}.")
