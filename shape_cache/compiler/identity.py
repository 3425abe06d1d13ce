"""Names for code and constants that are equal in every process and install, and differ when the thing does."""

from __future__ import annotations

import enum
import functools
import re
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import torch

from ..util.digest import digest, portable_code
from ..util.recent import Recent
from .devices import portable

PLAIN = (type(None), bool, int, float, str, bytes, slice, range, type(...), torch.dtype, torch.device, torch.layout)
_PACK = __name__.rpartition("shape_cache.")[0]  # in ComfyUI, the path of the pack's folder and a dot
_LEFT_WHOLE = ("einops", "torchvision")  # Dynamo does not look into their functions, so a version must fix them
_REMEMBERED = 4096
_names: Recent[int, tuple[Any, str]] = Recent(_REMEMBERED)
_full_names: dict[str, str] = {}


class Unnameable(Exception):
    """Nothing but its address tells the value from others."""


def module_name(name: str) -> str:
    """ComfyUI names a pack's modules after the folder that it is installed in."""
    if name.startswith(_PACK or "shape_cache"):
        return f".{name.removeprefix(_PACK)}"
    return re.sub(r"^.*[/\\]", "/", name)


def find_module(name: str) -> ModuleType:
    """The reverse of `module_name`, among the modules that are loaded. Raises LookupError."""
    if not name.startswith("/"):
        return sys.modules[_PACK + name[1:] if name.startswith(".") else name]
    if _full_names.get(name) not in sys.modules:  # only the name is kept, since a pack may be imported anew
        found = [other for other in sys.modules.copy() if module_name(other) == name]
        _full_names[name] = {1: found}[len(found)][0]
    return sys.modules[_full_names[name]]


def identity(value: Any) -> str:
    kind = type(value)
    if kind in PLAIN:
        return repr(portable(value) if kind is torch.device else value)
    if kind is FunctionType:
        # The name too: torch makes several of its functions from one piece of code.
        return f"{value.__name__} {_fixed(value.__code__)} in {_home(value.__globals__.get('__name__', ''))}"
    if kind in (MethodType, staticmethod, classmethod):
        return f"{kind.__name__} {identity(value.__func__)}"
    if kind is property:
        return f"property {identity(value.fget)}"
    if kind in (tuple, list, torch.Size):
        return f"{kind.__name__}({', '.join(map(identity, value))})"
    if kind in (set, frozenset):
        return f"{kind.__name__}({', '.join(sorted(map(identity, value)))})"
    return _fixed(value)


@functools.lru_cache(maxsize=_REMEMBERED)
def _home(module: str) -> str:
    package = module.partition(".")[0]
    return module_name(module) + (f" {sys.modules[package].__version__}" if package in _LEFT_WHOLE else "")


def _fixed(value: Any) -> str:
    """For what never changes, and is asked about in every block call. The entry keeps its address taken."""
    entry = _names.get(id(value))
    if entry is None:
        entry = _names[id(value)] = value, _name(value)
    return entry[1]


def _name(value: Any) -> str:
    if isinstance(value, CodeType):
        arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount, value.co_freevars
        return f"{value.co_name} {digest([portable_code(value), arguments])}"
    if isinstance(value, type):
        return " < ".join(f"{module_name(base.__module__)}.{base.__qualname__}" for base in value.__mro__)
    if isinstance(value, ModuleType):
        return f"module {module_name(value.__name__)}"
    if isinstance(value, (torch._ops.OpOverloadPacket, torch._ops.OperatorBase)):
        return f"operator {value}"
    if isinstance(value, enum.Enum):
        return f"{identity(type(value))} {value.name} {identity(value.value)}"
    if isinstance(value, (torch.memory_format, TypeVar)):
        return repr(value)
    if isinstance(value, BuiltinFunctionType) and type(value.__self__) is frozenset:  # such as `keyword.iskeyword`
        return f"{value.__name__} of {digest(identity(value.__self__))}"
    is_free = isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, (ModuleType, type, type(None)))
    if is_free or isinstance(value, MethodDescriptorType):
        return f"built-in {getattr(value, '__module__', '')}.{value.__qualname__}"
    raise Unnameable(f"the {type(value).__name__} {getattr(value, '__qualname__', '')}")
