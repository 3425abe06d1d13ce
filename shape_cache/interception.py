"""Routes a module's calls through a function, leaving its class, hooks and state dict as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Route = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Interceptor:
    """Stands as the module's instance `forward`, and hands `route` the module, the previous one and the arguments."""

    def __init__(self, module: nn.Module, route: Route) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self._module, self._forward = module, module.forward
        self._was_on_instance = "forward" in vars(module)
        self._route: Route | None = route
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._route is None:  # inside someone else's torch.compile
            return self._forward(*args, **kwargs)
        return self._route(self._module, self._forward, args, kwargs)

    def remove(self) -> None:
        """Where other code has wrapped this since, it stays in that chain and only passes calls on."""
        self._route = None
        state = vars(self._module)
        if state.get("forward") is self:
            del state["forward"]
            if self._was_on_instance:
                state["forward"] = self._forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets the previous forward, and so is not compiled."""
        return next, (iter([self._forward]),)
