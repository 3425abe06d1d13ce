"""Shallow copies of modules, which takes knowledge of `nn.Module`'s private fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_EMPTY_MODULE = vars(nn.Module())


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def shallow_copy(module: nn.Module) -> nn.Module:
    """A second object with the same attributes, children and weights."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    return copy


def mapped_copy(
    module: nn.Module, child: Callable[[str, nn.Module], nn.Module], weight: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A shallow copy whose children and own weights have been replaced."""
    copy = shallow_copy(module)
    vars(copy).update(
        _modules={name: None if part is None else child(name, part) for name, part in module._modules.items()},
        _parameters={name: None if part is None else weight(part) for name, part in module._parameters.items()},
        _buffers={name: None if part is None else weight(part) for name, part in module._buffers.items()},
    )
    return copy


def weightless_copy(layer: nn.Module, cls: type[nn.Module], **attributes: Any) -> nn.Module:
    """An object of `cls` with the layer's configuration, and none of its weights, children or hooks."""
    copy = object.__new__(cls)
    state = vars(copy)
    state.update(vars(layer))
    state.update(_EMPTY_MODULE, training=layer.training, **attributes)
    state.pop("forward", None)
    return copy
