"""Runs generated source as a module."""

from __future__ import annotations

import importlib.abc
from types import ModuleType
from typing import Any


def load(name: str, source: str, given: dict[str, Any]) -> ModuleType:
    """`given` are globals that the source finds."""
    module = ModuleType(name)
    vars(module).update(given)
    _Loader(source).exec_module(module)
    return module


class _Loader(importlib.abc.InspectLoader):
    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return self._source
