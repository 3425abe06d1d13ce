"""Shape Cache: torch.compile for diffusion models, built once and kept on disk."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import MissError, SettingError, ShapeCacheError, WarmListError

if TYPE_CHECKING:
    from .hosts.handle import Handle, compile

__version__ = "0.1.0"
__all__ = ["Handle", "MissError", "SettingError", "ShapeCacheError", "WarmListError", "__version__", "compile"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and the command does not always need it.
    if name in ("Handle", "compile"):
        from .hosts import handle

        return getattr(handle, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
