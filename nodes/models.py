"""The caches of ComfyUI's models, and their store."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from torch import nn

from ..shape_cache.caches import Caches
from ..shape_cache.catalogue import Catalogue
from ..shape_cache.environment import Ambient
from ..shape_cache.host import Host
from ..shape_cache.model import ModelCache
from ..shape_cache.settings import Policy
from ..shape_cache.store import open_store, store_folder
from .host import ComfyHost

_HOST = ComfyHost()


class Models(Caches):
    def __init__(self) -> None:
        # A bucket is executable code, and ComfyUI's routes cannot write to user folders that start with "__".
        super().__init__(lambda: open_store(store_folder(Path(folder_paths.get_user_directory()) / "__shape_cache")))

    def cache_for(
        self, patcher: Any, module: Callable[[], nn.Module], policy: Policy, part: str, host: Host = _HOST
    ) -> ModelCache:
        return self.of(patcher.model, module, policy, part, host)

    def catalogue(self) -> Catalogue:
        devices = {model_management.get_torch_device(), torch.device("cpu")}
        return Catalogue(
            self.store, self.all(), [Ambient.now(item).machine() | _HOST.ingredients() for item in devices]
        )
