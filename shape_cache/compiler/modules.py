"""Shallow copies and views of modules, which takes knowledge of `nn.Module`'s private fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

_EMPTY_MODULE = vars(nn.Module())
GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
CALL_METHODS = ("__call__", "_call_impl", "forward")  # those that a call of a module goes through


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return any(GLOBAL_HOOKS)


def is_class_method(module: nn.Module, name: str, method: Any) -> bool:
    # A patch that has been undone often leaves the original bound method on the instance.
    return (
        isinstance(method, MethodType) and method.__self__ is module and method.__func__ is getattr(type(module), name)
    )


def unpatched_parameters(layer: nn.Module) -> dict[str, Any] | None:
    """The layer's own parameters, unless a hook or something on the instance changes what calling it does."""
    state = layer.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or "_call_impl" in state:
        return None
    if "forward" in state and not is_class_method(layer, "forward", state["forward"]):
        return None
    parameters: dict[str, Any] = state["_parameters"]
    return parameters


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameters(copy: nn.Module, parameters: dict[str, Any]) -> None:
    vars(copy)["_parameters"] = parameters


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Several times as quick as `named_children`."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_blank(hooks: object) -> bool:
    """Whether these are the hooks of a `weightless_copy`."""
    return isinstance(hooks, dict) and any(hooks is blank for blank in _EMPTY_MODULE.values())


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has wrapped this module, or compiled it in place."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_dynamos(function: Any) -> bool:
    """Whether `torch.compile` or `torch.compiler.disable` has made this function."""
    return hasattr(function, "_torchdynamo_orig_callable")


def uncompiled_part(module: nn.Module, names: Sequence[str]) -> nn.Module | None:
    """None if it, or a module around it, `is_compiled`. Raises LookupError where there is no such part."""
    for name in names:
        if is_compiled(module):
            return None
        if (part := module._modules.get(name)) is None:
            raise LookupError(name)
        module = part
    return None if is_compiled(module) else module


def shallow_copy(module: nn.Module) -> nn.Module:
    """A second object with the same attributes, children and weights."""
    copy = object.__new__(type(module))
    object.__setattr__(copy, "__dict__", vars(module).copy())
    return copy


def with_child(module: nn.Module, name: str, child: nn.Module) -> nn.Module:
    copy = shallow_copy(module)
    vars(copy)["_modules"] = {**module._modules, name: child}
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


def bare_copy(module: nn.Module, child: Callable[[str, nn.Module], nn.Module], data: Callable[[Any], Any]) -> nn.Module:
    """With no hook and no replaced method, and with its children, weights and attributes passed through these."""
    cls, copy = type(module), mapped_copy(module, child, data)
    tables = {name: vars(copy)[name] for name in ("_modules", "_parameters", "_buffers")}
    own = {name: value for name, value in vars(module).items() if not callable(getattr(cls, name, None))}
    state = {name: data(value) for name, value in own.items() if name not in _EMPTY_MODULE}
    object.__setattr__(copy, "__dict__", {**vars(nn.Module()), **state, **tables, "training": False})
    return copy


def weightless_copy(layer: nn.Module, cls: type[nn.Module], **attributes: Any) -> nn.Module:
    """An object of `cls` with the layer's configuration, and none of its weights, children or hooks."""
    copy = object.__new__(cls)
    state = vars(layer).copy()
    state.update(_EMPTY_MODULE, training=layer.training, **attributes)
    state.pop("forward", None)
    object.__setattr__(copy, "__dict__", state)
    return copy


def unhooked_view(layer: nn.Module, attributes: dict[str, Any], forward: Any = None) -> nn.Module:
    """The layer with its class's forward or this one, no hooks, and these attributes.

    Not a copy: what a forward stores on the view, such as the place of a paged-in weight, is stored on the layer.
    """
    cls: Any = type(layer)
    view: nn.Module = object.__new__(_view_class(cls))
    unhooked: dict[str, Any] = {
        "forward": forward or MethodType(cls.forward, view),
        "_forward_hooks": {},
        "_forward_pre_hooks": {},
    }
    object.__setattr__(view, "_shown", {**attributes, **unhooked})
    object.__setattr__(view, "__dict__", vars(layer))
    return view


@functools.lru_cache(maxsize=64)
def _view_class(cls: type) -> type:
    def attribute(view: nn.Module, name: str) -> Any:
        shown = object.__getattribute__(view, "_shown")
        return shown[name] if name in shown else object.__getattribute__(view, name)

    members = {"__slots__": ("_shown",), "__getattribute__": attribute, "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)  # a host may know its layers by their name and module
