"""Routes a model's blocks to the engine for the length of one call. Clones share their modules, so nothing stays."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..shape_cache.compiler.modules import is_compiled
from ..shape_cache.dispatch import dispatch
from ..shape_cache.interception import Interceptor, Route
from ..shape_cache.run import Run
from .patches import object_patch

# Threads that call one module share its interceptors, and each has routes of its own.
_routes: ContextVar[dict[nn.Module, Route]] = ContextVar("routes")
_interceptors: dict[nn.Module, Interceptor] = {}
_users: Counter[nn.Module] = Counter()
_lock = threading.Lock()


@contextlib.contextmanager
def intercepted(model: nn.Module, run: Run, patcher: Any = None) -> Iterator[None]:
    routes = dict(_routes_of(model, run, patcher))
    with _lock:
        _interceptors.update({block: Interceptor(block, _route) for block in routes if block not in _interceptors})
        _users.update(routes.keys())
    token = _routes.set({**_routes.get({}), **routes})
    try:
        yield
    finally:
        _routes.reset(token)
        with _lock:
            for block in routes:
                _users[block] -= 1
                if not _users[block]:
                    del _users[block]
                    _interceptors.pop(block).remove()


def _routes_of(model: nn.Module, run: Run, patcher: Any) -> Iterator[tuple[nn.Module, Route]]:
    for plan in run.model.plan.regions:
        for path in plan.paths:
            try:
                block = model.get_submodule(path)
            except AttributeError:  # a patch has taken the block out
                continue
            enclosing = itertools.accumulate(filter(None, path.split(".")), getattr, initial=model)
            if any(map(is_compiled, enclosing)):
                run.note(f"Another pack has compiled {plan.name}, so it was left alone. Remove one of the two nodes.")
                continue
            objection = None
            if type(block).__name__ != plan.class_name:
                objection = f"a patch replaces it with a {type(block).__name__}"
            elif patch := object_patch(patcher, model, path, run.model.host):
                objection = f"a patch runs inside it ({patch})"
            yield block, functools.partial(dispatch, run, plan, objection=objection)


def _route(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    route = _routes.get({}).get(block)
    return route(block, forward, args, kwargs) if route else forward(*args, **kwargs)
