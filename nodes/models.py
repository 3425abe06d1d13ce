"""Finds the cache for a loaded model: one for each model hash and policy, whichever node asks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from torch import nn

from ..shape_cache.catalogue import Catalogue
from ..shape_cache.discovery import Plan, discover
from ..shape_cache.environment import Ambient
from ..shape_cache.host import Host
from ..shape_cache.model import ModelCache
from ..shape_cache.settings import Policy
from ..shape_cache.store import LocalStore, open_store, store_folder
from .host import ComfyHost

_HOST = ComfyHost()


class Models:
    def __init__(self) -> None:
        self._plans: weakref.WeakKeyDictionary[nn.Module, dict[str, Plan]] = weakref.WeakKeyDictionary()
        self._caches: dict[tuple[Plan, Policy], ModelCache] = {}

    @functools.cached_property
    def store(self) -> LocalStore:
        # A bucket is executable code, and ComfyUI's routes cannot write to user folders that start with "__".
        return open_store(store_folder(Path(folder_paths.get_user_directory()) / "__shape_cache"))

    def cache_for(
        self, patcher: Any, module: Callable[[], nn.Module], policy: Policy, part: str, host: Host = _HOST
    ) -> ModelCache:
        """`module` gives the part of the patcher's model that is to be compiled. It is asked once for each load."""
        plans = self._plans.setdefault(patcher.model, {})
        if policy.scope not in plans:
            plans[policy.scope] = discover(module(), host, policy.scope)
        plan = plans[policy.scope]
        return self._caches.setdefault((plan, policy), ModelCache(plan, policy, host, self.store, part))

    def all(self) -> list[ModelCache]:
        return list(self._caches.values())

    def catalogue(self) -> Catalogue:
        devices = {model_management.get_torch_device(), torch.device("cpu")}
        return Catalogue(self.store, self.all(), [Ambient.now(item).machine() | _HOST.packages() for item in devices])
