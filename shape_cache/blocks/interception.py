"""Routes a module's calls through a function, leaving its class, hooks and state dict as they are."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..compiler.modules import is_class_method
from .wrappers import Route, call_inside


class Interceptor:
    """Stands as the module's instance `forward`, and hands `route` the module, the previous one and the arguments.

    Under diffusers' and accelerate's hooks it stands inside them all. They fetch weights or skip the block, which no
    graph can, and they drop whatever is outside them when they are removed.
    """

    # A later hook copies all of `__dict__` to its own wrapper.
    __slots__ = ("__dict__", "__weakref__", "_forward", "_module", "_of_class", "_route", "_was_on_instance")

    def __init__(self, module: nn.Module, route: Route) -> None:
        state, name = module.__dict__, "forward"
        self._was_on_instance = name in state
        if self._was_on_instance:
            unhooked = (place for place in _places(module) if _is_unhooked(module, place[0].get(place[1])))
            state, name = next(unhooked, (state, name))
        self._module, self._of_class = module, type(module).forward
        self._forward = self.__wrapped__ = state[name] if self._was_on_instance else module.forward
        self._route: Route | None = route
        state[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self._module, self._forward
        if not self._was_on_instance and type(module).forward is not self._of_class:  # it has been replaced since
            forward = type(module).forward.__get__(module)
        if torch.compiler.is_dynamo_compiling() or self._route is None:  # inside someone else's torch.compile
            return forward(*args, **kwargs)
        if self._was_on_instance and not _is_unhooked(module, forward):
            return call_inside(self._route, module, forward, args, kwargs)
        return self._route(module, forward, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """As `functools.wraps` would have it, which takes too long for something that is made at each step."""
        if name in ("__name__", "__qualname__", "__annotations__"):
            return getattr(self._forward, name)
        raise AttributeError(name)

    def remove(self) -> None:
        """Where unknown code has wrapped this since, it stays in that chain and only passes calls on."""
        self._route = None
        own = self._module.__dict__
        if own.get("forward") is self and not self._was_on_instance:
            del own["forward"]
            if "_diffusers_hook" not in own and "_old_forward" not in own:
                return
        for state, name in _places(self._module):
            if state.get(name) is self:
                state[name] = self._forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets the previous forward, and so is not compiled."""
        return next, (iter([self._forward]),)


def _places(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The module's own `forward`, and those that its hooks go on to."""
    state = vars(module)
    links = [link.__dict__ for link in getattr(state.get("_diffusers_hook"), "_fn_refs", ())]
    inner = [(link, name) for link in links for name in ("forward", "original_forward")]
    return [(state, "forward"), (state, "_old_forward"), *inner]


def _is_unhooked(module: nn.Module, forward: Any) -> bool:
    return isinstance(forward, Interceptor) or is_class_method(module, "forward", forward)


# Threads that call one module share its interceptor, and each has routes of its own.
_routes: ContextVar[dict[nn.Module, Route] | None] = ContextVar("routes", default=None)
_interceptors: dict[nn.Module, Interceptor] = {}
_active: list[dict[nn.Module, Route]] = []
_lock = threading.Lock()


def routed(routes: dict[nn.Module, Route]) -> contextlib.AbstractContextManager[None]:
    """For the length of the `with` block, and for this thread."""
    return _routed(routes) if routes else contextlib.nullcontext()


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


def _route(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    route = (_routes.get() or {}).get(block)
    return forward(*args, **kwargs) if route is None else route(block, forward, args, kwargs)
