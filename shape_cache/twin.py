"""A block as the graph sees it: a shallow copy, with stand-ins for the layers that the host manages.

A twin is made for each call, from the live block. So Dynamo's guards see every attribute, hook and
patch as it is now, and nothing that outlives the call refers to a weight.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import nn

from .compiler.modules import has_hooks, mapped_copy, shallow_copy, weightless_copy
from .host import Host
from .layers import HiddenWeight, layer_kind
from .layout import standard_alias

_HIDDEN = HiddenWeight()


class Twin:
    def __init__(self, block: nn.Module, forward: Any, host: Host, device: torch.device) -> None:
        """`forward` is what the block would run without Shape Cache."""
        self._host = host
        self._device = device
        self.layers: dict[str, nn.Module] = {}  # the live layers behind the stand-ins, by path
        self.patched: set[str] = set()  # those with a hook or a replaced forward
        self.module = self._copy(block, "") if host.manages_weights else shallow_copy(block)
        _set_forward(self.module, block, forward)

    def _copy(self, module: nn.Module, prefix: str) -> nn.Module:
        twin = mapped_copy(module, lambda name, child: self._child(child, prefix + name), self._resident)
        if "forward" in vars(module):
            _set_forward(twin, module, module.forward)
        return twin

    def _child(self, module: nn.Module, path: str) -> nn.Module:
        if not self._host.manages(module):
            return self._copy(module, f"{path}.")
        if has_hooks(module) or not _is_class_forward(module, module.forward):
            self.patched.add(path)
        elif plain := self._host.plain_class(module):
            return weightless_copy(module, plain, weight=None, bias=None)
        self.layers[path] = module
        bias = None if getattr(module, "bias", None) is None else _HIDDEN
        return weightless_copy(module, layer_kind(module), weight=_HIDDEN, bias=bias, live_path=path)

    def _resident(self, weight: torch.Tensor) -> torch.Tensor:
        """A block's bare weights change device with the load state; the graph must not see that."""
        weight = weight.detach().to(self._device)
        return standard_alias(weight) if type(weight) is torch.Tensor else weight


def _is_class_forward(module: nn.Module, forward: Any) -> bool:
    # A patch that has been undone often leaves the original bound method on the instance.
    return isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is type(module).forward


def _set_forward(twin: nn.Module, live: nn.Module, forward: Any) -> None:
    if _is_class_forward(live, forward):
        vars(twin).pop("forward", None)
    elif isinstance(forward, MethodType) and forward.__self__ is live:
        vars(twin)["forward"] = MethodType(forward.__func__, twin)
    else:
        vars(twin)["forward"] = forward
