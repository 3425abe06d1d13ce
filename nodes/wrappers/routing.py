"""Routes a model's blocks to the engine for the length of one call. Clones share their modules, so nothing stays."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from ...shape_cache.blocks.discovery import RegionPlan
from ...shape_cache.blocks.interception import Interceptor, Route
from ...shape_cache.compiler.modules import uncompiled_part
from ...shape_cache.runtime.dispatch import dispatch
from ...shape_cache.runtime.run import Run
from ..host.patches import object_patch
from ..quirks import unet_stacks

# Threads that call one module share its interceptors, and each has routes of its own.
_routes: ContextVar[dict[nn.Module, Route] | None] = ContextVar("routes", default=None)
_interceptors: dict[nn.Module, Interceptor] = {}
_active: list[dict[nn.Module, Route]] = []
_lock = threading.Lock()


def intercepted(model: nn.Module, run: Run, patcher: Any = None) -> contextlib.AbstractContextManager[None]:
    has_object_patches = any(key.startswith("diffusion_model.") for key in getattr(patcher, "object_patches", ()))
    routes: dict[nn.Module, Route] = {}
    for plan in run.model.plan.regions:
        of_blocks = functools.partial(_routes_of, model, run, plan, patcher if has_object_patches else None)
        for parent, paths in unet_stacks.stacks(plan.paths).items():
            stack = _part(model, parent) if parent and not has_object_patches else None
            if stack is not None and unet_stacks.can_chain(run, plan, stack):
                routed = functools.partial(_routed_later, of_blocks, paths)
                routes[stack] = functools.partial(unet_stacks.call_stack, run, plan, routed)
            else:
                routes |= of_blocks(paths)
    return _routed(routes)


def _routed_later(
    routes_of: Callable[[list[str]], dict[nn.Module, Route]], paths: list[str]
) -> contextlib.AbstractContextManager[None]:
    return _routed(routes_of(paths))


@contextlib.contextmanager
def _routed(routes: dict[nn.Module, Route]) -> Iterator[None]:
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


def _routes_of(model: nn.Module, run: Run, plan: RegionPlan, patcher: Any, paths: list[str]) -> dict[nn.Module, Route]:
    """`patcher` is given only if it has object patches."""
    routes: dict[nn.Module, Route] = {}
    usual = functools.partial(dispatch, run, plan)
    for path in paths:
        try:
            block = uncompiled_part(model, _names(path))
        except LookupError:  # a patch has taken the block out
            continue
        if block is None:
            run.record.note(
                f"Another pack has compiled {plan.name}, so it was left alone. Remove one of the two nodes."
            )
            continue
        objection = None
        if type(block).__name__ != plan.class_name:
            objection = f"a patch replaces it with a {type(block).__name__}"
        elif patcher and (patch := object_patch(patcher, model, path)):
            objection = f"a patch runs inside it ({patch})"
        routes[block] = functools.partial(usual, objection=objection) if objection else usual
    return routes


def _part(model: nn.Module, path: str) -> nn.Module | None:
    try:
        return uncompiled_part(model, _names(path))
    except LookupError:
        return None


@functools.lru_cache(maxsize=4096)
def _names(path: str) -> list[str]:
    return path.split(".") if path else []


def _route(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    route = (_routes.get() or {}).get(block)
    return forward(*args, **kwargs) if route is None else route(block, forward, args, kwargs)
