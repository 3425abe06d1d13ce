"""Routes a module's calls through a function, leaving its class, hooks and state dict as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

Route = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Interceptor:
    """Stands as the module's instance `forward`, and hands `route` the module, the previous one and the arguments.

    Under diffusers' and accelerate's hooks it stands inside them all. They fetch weights or skip the block, which no
    graph can, and they drop whatever is outside them when they are removed.
    """

    # A later hook copies all of `__dict__` to its own wrapper.
    __slots__ = ("__dict__", "__weakref__", "_forward", "_module", "_route", "_was_on_instance")

    def __init__(self, module: nn.Module, route: Route) -> None:
        places = _places(module)
        state, name = next((place for place in places if _is_unhooked(module, place[0].get(place[1]))), places[0])
        self._was_on_instance = name in state
        self._module, self._forward = module, state.get(name, module.forward)
        functools.update_wrapper(self, self._forward, updated=())
        self._route: Route | None = route
        state[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._route is None:  # inside someone else's torch.compile
            return self._forward(*args, **kwargs)
        return self._route(self._module, self._forward, args, kwargs)

    def remove(self) -> None:
        """Where unknown code has wrapped this since, it stays in that chain and only passes calls on."""
        self._route = None
        if vars(self._module).get("forward") is self and not self._was_on_instance:
            del vars(self._module)["forward"]
        for state, name in _places(self._module):
            if state.get(name) is self:
                state[name] = self._forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets the previous forward, and so is not compiled."""
        return next, (iter([self._forward]),)


def is_class_method(module: nn.Module, name: str, method: Any) -> bool:
    # A patch that has been undone often leaves the original bound method on the instance.
    return (
        isinstance(method, MethodType) and method.__self__ is module and method.__func__ is getattr(type(module), name)
    )


def _places(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The module's own `forward`, and those that its hooks go on to."""
    state = vars(module)
    links = [link.__dict__ for link in getattr(state.get("_diffusers_hook"), "_fn_refs", ())]
    inner = [(link, name) for link in links for name in ("forward", "original_forward")]
    return [(state, "forward"), (state, "_old_forward"), *inner]


def _is_unhooked(module: nn.Module, forward: Any) -> bool:
    return isinstance(forward, Interceptor) or is_class_method(module, "forward", forward)
