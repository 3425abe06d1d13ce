"""A call's frame without a weight or an activation in it, from which a frame to build on can be made anywhere."""

from __future__ import annotations

import enum
import functools
import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.architecture import PIECE
from ..blocks.interception import Interceptor
from ..blocks.leaves import items_of
from ..blocks.stand_ins import StandIn
from ..compiler import Frame
from ..compiler.bindings.outline import TensorOutline
from ..compiler.identity import PLAIN, module_name
from ..pieces.piece import piece_class

_DATA = {*PLAIN, tuple, list, dict, set, frozenset, OrderedDict, defaultdict, torch.Size}


class Absent:
    """Stands for an object that a sketch does not carry. A trace that uses it fails, or fits no real call."""


@dataclass
class Sketch:
    data: bytes
    tensors: list[TensorOutline]
    argument_bytes: int
    obstacle: str | None  # why no other process can make the frame
    # This process's own objects, which a worker does not get. They may hold a model, so nothing here holds them.
    near: dict[int, Callable[[], Any]] = field(default_factory=dict)
    packs: dict[str, list[str]] = field(default_factory=dict)  # by name, the folders of the host's other packs

    @classmethod
    def of(cls, frame: Frame, options: Any) -> Sketch:
        """`options` are the host's own argument in the frame. Raises where the frame cannot be written down."""
        file = io.BytesIO()
        writer = _Writer(file, frame, options)
        writer.dump(frame)
        size = sum(tensor.nbytes for tensor in frame.tensors.values())
        others = (name for name in writer.packages if name in sys.modules and module_name(name).startswith("/"))
        packs = {name: [*getattr(sys.modules[name], "__path__", ())] for name in others}
        return cls(file.getvalue(), writer.tensors, size, writer.obstacle, writer.near, packs)

    def make_packs_importable(self) -> None:
        """In a worker. Their entry points do not run: those register nodes and routes, and some install packages."""
        for name, folders in self.packs.items():
            vars(sys.modules.setdefault(name, ModuleType(name))).setdefault("__path__", folders)

    @property
    def bytes(self) -> int:
        return sum(torch.Size(tensor.shape).numel() * tensor.dtype.itemsize for tensor in self.tensors)

    @property
    def has_gaps(self) -> bool:
        return any(reference() is None for reference in self.near.values())

    def frame(self) -> Frame:
        """With tensors of zeros."""
        return self._read([tensor.zeros() for tensor in self.tensors])

    def outline(self) -> Frame:
        return self._read(self.tensors)

    def _read(self, tensors: list[Any]) -> Frame:
        near = self.near

        class Reader(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                kind, key = reference
                if kind == "tensor":
                    return tensors[key]
                found = near[key]() if key in near else None
                return Absent() if found is None else found

        frame: Frame = Reader(io.BytesIO(self.data)).load()
        return frame


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, frame: Frame, options: Any) -> None:
        super().__init__(file)
        self.tensors: list[TensorOutline] = []
        self.near: dict[int, Callable[[], Any]] = {}
        self.obstacle: str | None = None
        self.packages: set[str] = set()  # of the classes and functions that it carries
        self._places: dict[int, int] = {}
        parts = list(frame.block.modules())
        self._parts = set(map(id, parts))
        # The host's options and its layers' attributes lead to patches, LoRAs and the whole model.
        hosts = _objects_in([options, *(vars(part) for part in parts if isinstance(part, StandIn))])
        self._hosts = {id(leaf) for leaf in hosts if not _is_own(leaf)}

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        kind = type(value)
        if kind in _DATA:
            return None
        if kind in (Tensor, nn.Parameter):
            if id(value) not in self._places:
                self._places[id(value)] = len(self.tensors)
                self.tensors.append(TensorOutline(kind, tuple(value.shape), value.stride(), value.dtype, value.device))
            return "tensor", self._places[id(value)]
        if isinstance(value, (type, FunctionType)):
            is_carried = _is_importable(value) or PIECE in vars(value) or self._is_open_closure(value)
        elif isinstance(value, enum.Enum):
            is_carried = _is_importable(kind)
        elif isinstance(value, nn.Module):
            is_carried = id(value) in self._parts
        else:
            is_data = isinstance(value, (tuple, dict, BuiltinFunctionType, MethodType, functools.partial))
            has_fields = hasattr(value, "__dict__") or items_of(value) is not None
            is_carried = is_data or (has_fields and not isinstance(value, (Tensor, ModuleType)))
            is_carried &= id(value) not in self._hosts
        if is_carried:
            self.packages.add(str(getattr(value, "__module__", "")).partition(".")[0])
            kind, home, _ = vars(kind).get(PIECE, (kind, None, None))
            self.packages.update(str(name).partition(".")[0] for name in (home, kind.__module__))
            is_known = kind in _BUILT_IN or isinstance(value, type) or _is_importable(kind)
            if not is_known or (home and not _only_defines(home)):
                self.obstacle = f"a worker cannot import its class {kind.__name__}"
            return None
        try:
            self.near[id(value)] = weakref.ref(value)
        except TypeError:
            self.near[id(value)] = lambda: None
        return "near", id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and PIECE in vars(value):
            return piece_class, vars(value)[PIECE]
        if self._is_open_closure(value):
            about = marshal.dumps(value.__code__), value.__globals__["__name__"], value.__name__
            held = [cell.cell_contents for cell in value.__closure__]
            return _closure, (*about, value.__defaults__, value.__kwdefaults__, held)
        # Not by its name, which on a twin leads to the attribute that holds this very method.
        return (_bound, (value.__func__, value.__self__)) if type(value) is MethodType else NotImplemented

    def _is_open_closure(self, value: Any) -> bool:
        if type(value) is not FunctionType or id(value) in self._hosts or items_of(value) is None:
            return False
        home = value.__globals__.get("__name__", "")
        return getattr(sys.modules.get(home), "__dict__", None) is value.__globals__ and _only_defines(home)


_BUILT_IN = (FunctionType, BuiltinFunctionType, MethodType, Interceptor)


def _objects_in(value: Any) -> Iterator[Any]:
    """All but the built-in containers."""
    if not isinstance(value, (tuple, list, dict)):
        yield value
    for _, item in items_of(value) or ():
        yield from _objects_in(item)


def _bound(function: Any, owner: Any) -> Any:
    return MethodType(function, owner) if callable(function) else function


def _closure(code: bytes, home: str, name: str, defaults: Any, keywords: Any, held: list[Any]) -> FunctionType:
    scope = vars(importlib.import_module(home))
    function = FunctionType(marshal.loads(code), scope, name, defaults, tuple(map(CellType, held)))
    function.__kwdefaults__ = keywords
    return function


def _is_own(value: Any) -> bool:
    return module_name(type(value).__module__).startswith(".")


def _is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value and _only_defines(value.__module__)


@functools.cache
def _only_defines(name: str) -> bool:
    """Not a script, nor a pack's entry point, nor a module that loads a model when it is imported."""
    if name == "__main__" or (module_name(name).startswith("/") and "." not in name):
        return False
    values = list(vars(sys.modules[name]).values())
    return not any(issubclass(type(value), nn.Module) or hasattr(type(value), "components") for value in values)
