"""Hashes of a model's structure and code, whatever its weights and load state."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import nn

from ..compiler.identity import module_name
from ..util.digest import code_digest, digest, nested_code
from .host import Layers
from .stand_ins import layer_kind

_LOAD_STATE = frozenset({"device", "dtype", "training"})
PIECE = "shape_cache_piece"  # on the class of a piece of a block: what it can be made from


def is_piece(module: Any) -> bool:
    return PIECE in vars(type(module))


def model_hash(model: nn.Module, layers: Layers) -> str:
    return digest(
        [(path, _structure(part, layers), _configuration(part, layers)) for path, part in parts(model, layers)]
    )


def structure_hash(block: nn.Module, layers: Layers) -> str:
    """Equal for blocks with the same classes and weight shapes: the members of one region."""
    return digest([(path, _structure(part, layers)) for path, part in parts(block, layers)])


def code_hash(blocks: list[nn.Module], layers: Layers) -> str:
    """A hash of the code that tracing these blocks may read.

    It lets a frozen model see that an update made its buckets useless. It is not what prevents a
    stale hit: the digest of the traced graph is.
    """
    classes = {type(part) for block in blocks for _, part in parts(block, layers) if not layers.manages(part)}
    return code_digest((method for cls in classes for method in methods(cls)), layers.usual_functions())


def methods(cls: type) -> Iterator[FunctionType]:
    """The functions that a module class and its bases define, torch's and special ones apart."""
    for base in cls.__mro__:
        for name, member in () if base.__module__.startswith("torch.") else vars(base).items():
            if inspect.isfunction(member) and not name.startswith("__"):
                yield from filter(inspect.isfunction, [inspect.unwrap(member)])


@functools.lru_cache(maxsize=1024)
def layers_read_by(cls: type) -> frozenset[str]:
    """The names of the parts whose weights its methods take for themselves, as in `self.norm.weight`."""
    found = set()
    for code in (code for method in methods(cls) for code in nested_code(method.__code__)):
        names = [item.argval if item.opname == "LOAD_ATTR" else None for item in dis.get_instructions(code)]
        for part, weight, fact in zip(names, names[1:], names[2:], strict=False):
            if part and weight in ("weight", "bias") and fact not in ("dtype", "device", "shape"):
                found.add(part)
    return frozenset(found)


def parts(module: nn.Module, layers: Layers, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The module and those in it, under paths that start with a dot. A managed layer counts as one."""
    yield path, module
    if not layers.manages(module):
        for name, child in module.named_children():
            yield from parts(child, layers, f"{path}.{name}")


def _structure(module: nn.Module, layers: Layers) -> Any:
    if layers.manages(module):
        # Its class and its stored weight depend on how it was loaded and quantised; its sizes do not.
        module = layers.described(module)
        kind = layer_kind(module)
        return [kind.__name__, [repr(getattr(module, name, None)) for name in kind.sizes]]
    # Not the class's module: ComfyUI names a pack's modules after the folder it is installed in.
    shapes = [(name, list(weight.shape)) for name, weight in module.named_parameters(recurse=False)]
    return [_class_of(module).__qualname__, shapes]


def _class_of(module: nn.Module) -> type:
    """A pack may put the blocks into a list of its own, which loads them in turn. That is load state too."""
    cls = type(module)
    is_list = issubclass(cls, nn.ModuleList) and cls.forward is nn.ModuleList.forward
    return nn.ModuleList if is_list and module_name(cls.__module__).startswith("/") else cls


def _configuration(module: nn.Module, layers: Layers) -> dict[str, str]:
    """Attributes named after constructor arguments. Others are state that hosts and patches leave behind."""
    if layers.manages(module):
        return {}
    state = vars(module)
    values = {name: state[name] for name in _constructor_arguments(_class_of(module)) if name in state}
    config = getattr(module, "config", None)
    if isinstance(config, Mapping):
        values.update(config)
    return {
        name: repr(list(value) if isinstance(value, tuple) else value)  # a saved config turns tuples into lists
        for name, value in values.items()
        if isinstance(name, str) and not name.startswith("_") and name not in _LOAD_STATE and _is_plain(value)
    }


@functools.cache
def _constructor_arguments(cls: type) -> frozenset[str]:
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    return frozenset(
        name for init in constructors if inspect.isfunction(init) for name in inspect.signature(init).parameters
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))
