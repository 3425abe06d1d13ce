"""Routes a model's blocks to the engine for the length of one call. Clones share their modules, so nothing stays."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..shape_cache.compiler.modules import uncompiled_part
from ..shape_cache.discovery import RegionPlan
from ..shape_cache.dispatch import dispatch
from ..shape_cache.interception import Interceptor
from ..shape_cache.run import Run
from .patches import object_patch

Route = tuple[Run, RegionPlan, str | None]  # with the reason to run the block eagerly, if there is one

# Threads that call one module share its interceptors, and each has routes of its own.
_routes: ContextVar[dict[nn.Module, Route] | None] = ContextVar("routes", default=None)
_interceptors: dict[nn.Module, Interceptor] = {}
_active: list[dict[nn.Module, Route]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def intercepted(model: nn.Module, run: Run, patcher: Any = None) -> Iterator[None]:
    routes = _routes_of(model, run, patcher)
    with _lock:
        _interceptors.update({block: Interceptor(block, _route) for block in routes if block not in _interceptors})
        _active.append(routes)
    outer = _routes.get()
    token = _routes.set(outer | routes if outer else routes)
    try:
        yield
    finally:
        _routes.reset(token)
        with _lock:
            _active[:] = [other for other in _active if other is not routes]
            for block in set(routes).difference(*_active):
                _interceptors.pop(block).remove()


def _routes_of(model: nn.Module, run: Run, patcher: Any) -> dict[nn.Module, Route]:
    routes = {}
    has_patches = any(key.startswith("diffusion_model.") for key in getattr(patcher, "object_patches", ()))
    for plan in run.model.plan.regions:
        for path in plan.paths:
            try:
                block = uncompiled_part(model, _names(path))
            except LookupError:  # a patch has taken the block out
                continue
            if block is None:
                run.note(f"Another pack has compiled {plan.name}, so it was left alone. Remove one of the two nodes.")
                continue
            objection = None
            if type(block).__name__ != plan.class_name:
                objection = f"a patch replaces it with a {type(block).__name__}"
            elif has_patches and (patch := object_patch(patcher, model, path, run.model.host)):
                objection = f"a patch runs inside it ({patch})"
            routes[block] = run, plan, objection
    return routes


@functools.lru_cache(maxsize=4096)
def _names(path: str) -> list[str]:
    return path.split(".") if path else []


def _route(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    route = (_routes.get() or {}).get(block)
    if route is None:
        return forward(*args, **kwargs)
    return dispatch(route[0], route[1], block, forward, args, kwargs, route[2])
