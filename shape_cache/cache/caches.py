"""Finds the cache for a loaded model: one for each model hash and policy, whoever asks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

from torch import nn

from ..blocks.discovery import Plan, discover
from ..blocks.host import Host
from ..settings import Policy
from ..store import Store
from .model import ModelCache


class Caches:
    def __init__(self, open_store: Callable[[], Store]) -> None:
        self._open_store = open_store
        self._plans: weakref.WeakKeyDictionary[nn.Module, dict[str, Plan]] = weakref.WeakKeyDictionary()
        self._caches: dict[tuple[Plan, Policy], ModelCache] = {}

    @functools.cached_property
    def store(self) -> Store:
        return self._open_store()

    def of(
        self, owner: nn.Module, module: Callable[[], nn.Module], policy: Policy, part: str, host: Host
    ) -> ModelCache:
        """`module` gives what is to be compiled of `owner`. It is asked once for each load."""
        plans = self._plans.setdefault(owner, {})
        if policy.scope not in plans:
            plans[policy.scope] = discover(module(), host.layers, policy.scope, is_vae=part == "vae")
        plan = plans[policy.scope]
        return self._caches.setdefault((plan, policy), ModelCache(plan, policy, host, self.store, part))

    def all(self) -> list[ModelCache]:
        return list(self._caches.values())
