"""A block as the graph sees it: a shallow copy, with stand-ins for the layers that the host manages.

A twin is made from the live block, for each call that has no shortcut. So Dynamo's guards see every attribute, hook and
patch as it is now, and nothing that outlives the call refers to a weight.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.modules import (
    is_class_method,
    mapped_copy,
    own_parameters,
    set_parameters,
    shallow_copy,
    unhooked_view,
    weightless_copy,
)
from .architecture import layers_read_by
from .dense import own_weight
from .host import Layers
from .patches import Finding, refuse
from .stand_ins import UNFUSED, HiddenWeight

_HIDDEN = HiddenWeight()


class Twin:
    def __init__(
        self,
        block: nn.Module,
        forward: Any,
        layers: Layers,
        device: torch.device,
        dtype: torch.dtype,
        fused_norms: bool,
    ) -> None:
        """`forward` is what the block would run without Shape Cache; `dtype` is the one it computes in."""
        self._layers, self._device, self.dtype = layers, device, dtype
        self.fused_norms = fused_norms
        self.has_patched_norm = False  # then only a twin without `fused_norms` will do
        self.layers: dict[str, nn.Module] = {}  # the live layers behind the stand-ins, by path
        self.module = (
            _copy(block, layers, self._stand_in, self._resident) if layers.manages_weights else shallow_copy(block)
        )
        _set_forward(self.module, block, forward)

    def _stand_in(self, layer: nn.Module, path: str, is_read: bool) -> nn.Module:
        cls = self._layers.stand_in(layer)
        is_patched = self._layers.is_patched(layer)
        if cls in UNFUSED and (is_patched or not self.fused_norms):
            cls = UNFUSED[cls]
            self.has_patched_norm |= is_patched
        if is_patched and not getattr(cls, "calls_layer", False):
            refuse([Finding.of(f"on {path}, whose arithmetic is in the graph", paths=path)])
        described = self._layers.described(layer)
        if not hasattr(cls, "calls_layer"):
            return weightless_copy(described, cls, weight=None, bias=None)
        self.layers[path] = layer
        bias = None if getattr(described, "bias", None) is None else _HIDDEN
        stand_in = weightless_copy(described, cls, weight=_HIDDEN, bias=bias, live_path=path)
        self._layers.disguise(stand_in, self._device)
        if is_read:  # as it is stored, which is how the block's own code gets it
            own = own_parameters(described)
            for name in own:
                vars(stand_in).pop(name, None)
            set_parameters(stand_in, {name: None if it is None else self._resident(it) for name, it in own.items()})
        return stand_in

    def _resident(self, weight: Tensor) -> Tensor:
        return own_weight(weight, self._device, self.dtype)


def unpatched_copy(block: nn.Module, forward: Any, layers: Layers) -> nn.Module:
    """A block that computes with the live weights, but whose managed layers run no hook and no patch."""
    copy = _copy(block, layers, lambda layer, *_: unhooked_view(layer, layers.unpatched(layer)), lambda same: same)
    _set_forward(copy, block, forward)
    return copy


def _copy(
    module: nn.Module,
    layers: Layers,
    layer: Callable[[nn.Module, str, bool], nn.Module],
    weight: Callable[[Tensor], Tensor],
    prefix: str = "",
) -> nn.Module:
    def child(name: str, part: nn.Module) -> nn.Module:
        path = prefix + name
        if layers.manages(part):
            return layer(part, path, name in layers_read_by(cls))
        return _copy(part, layers, layer, weight, f"{path}.")

    cls: type = type(module)
    copy = mapped_copy(module, child, weight)
    for name in layers.hook_attributes:
        vars(copy).pop(name, None)
    if "forward" in vars(module):
        _set_forward(copy, module, module.forward)
    return copy


def _set_forward(copy: nn.Module, live: nn.Module, forward: Any) -> None:
    if is_class_method(live, "forward", forward):
        vars(copy).pop("forward", None)
    elif isinstance(forward, MethodType) and forward.__self__ is live:
        vars(copy)["forward"] = MethodType(forward.__func__, copy)
    else:
        vars(copy)["forward"] = forward
