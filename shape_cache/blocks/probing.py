"""Finds which sizes of the blocks' arguments follow the batch, by running the model's own code at batch 1 and 2.

That is a copy of the model with no hook, patch or cache, whose layers give zeros and whose blocks compute nothing. It
is stopped before it draws a random number or writes to a tensor of the real one. A wrong answer costs only a build.
"""

from __future__ import annotations

import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from copy import copy as shallow_copy
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.identity import PLAIN
from ..compiler.modules import bare_copy, unhooked_view, weightless_copy
from ..compiler.sandbox import Sandbox
from .architecture import methods
from .call import Call
from .host import Host
from .leaves import map_leaves
from .stand_ins import StandIn, layer_kind

log = logging.getLogger("shape_cache")

# By the block's path, the leaf and the dimension: how many times the batch a size is.
Observation = dict[str, dict[str, dict[int, int]]]
_DEPTH = 8  # to which a model's settings and arguments are copied


class _Seen(BaseException):
    """Every block has been called."""


def observe(
    host: Host, model: nn.Module, paths: Sequence[str], args: Any, kwargs: dict[str, Any]
) -> Observation | None:
    """None unless the model is a host's own, and is called at batch 1."""
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, (Tensor, list, tuple))), None)
    first = first[0] if isinstance(first, (list, tuple)) and first else first
    is_hosts = host.layers.manages_weights or type(model).__module__.startswith("diffusers.")
    if not (is_hosts and isinstance(first, Tensor) and first.shape[:1] == (1,)):
        return None
    if not _is_unaltered(type(model)):
        return {}
    with host.process.unrecorded():
        one = _Probe(host, paths, 1).shapes(model, args, kwargs)
        two = _Probe(host, paths, 2).shapes(model, args, kwargs) if one else {}
    return {
        path: {leaf: _doubled(shape, two[path].get(leaf, ())) for leaf, shape in one[path].items()}
        for path in one.keys() & two.keys()
    }


def _doubled(one: Sequence[int], two: Sequence[int]) -> dict[int, int]:
    return {at: size for at, (size, other) in enumerate(zip(one, two, strict=False)) if other == 2 * size > 0}


def _is_unaltered(cls: type) -> bool:
    homes = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return all(str(method.__globals__.get("__name__")).partition(".")[0] in homes for method in methods(cls))


class _Probe:
    def __init__(self, host: Host, paths: Sequence[str], batch: int) -> None:
        self._host, self._paths, self._batch = host, set(paths), batch
        self._sandbox = Sandbox()
        self._shapes: dict[str, dict[str, Sequence[int]]] = {}
        self._results: dict[Hashable, Any] = {}

    def shapes(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, dict[str, Sequence[int]]]:
        """Of the blocks that it has got to."""
        try:
            names = list(inspect.signature(type(model).forward).parameters)[1:]
            given = [
                self._argument(name, value) for name, value in zip([*names, *[""] * len(args)], args, strict=False)
            ]
            named = {name: self._argument(name, value) for name, value in kwargs.items()}
            copy = self._module(model, "")
            with torch.no_grad(), self._sandbox:
                copy.forward(*given, **named)
        except _Seen:
            pass
        except Exception as error:  # as when the model takes only one batch size, or the device is full
            _raise_cancel(self._host, error)
            log.debug("The model could not be probed at batch %d", self._batch, exc_info=True)
        return self._shapes

    def _argument(self, name: str, value: Any) -> Any:
        is_options = name == self._host.options.argument and isinstance(value, dict)

        def repeated(_: str, leaf: Any) -> Any:
            if type(leaf) is not Tensor or leaf.shape[:1] != (1,):
                return leaf
            wide = leaf.expand(self._batch, *leaf.shape[1:])
            return wide if is_options else wide.clone(memory_format=torch.contiguous_format)  # those may be large

        if is_options:
            value = {key: item for key, item in value.items() if not _holds(item, Callable, _DEPTH)}
        value = self._host.options.for_a_probe(name, value)
        return map_leaves(self._data(value, _DEPTH), name, repeated)

    def _module(self, module: nn.Module, path: str) -> nn.Module:
        layers = self._host.layers
        if layers.manages(module):
            described = layers.described(module)
            is_known = layers.stand_in(module) is not StandIn and layer_kind(described) is not StandIn
            zeros = functools.partial(_zeros_from, described) if is_known else None
            return unhooked_view(module, layers.unpatched(module), zeros)
        copy = bare_copy(module, lambda name, child: self._module(child, f"{path}.{name}".lstrip(".")), self._setting)
        if path in self._paths:
            vars(copy)["forward"] = functools.partial(self._block, path, weakref.ref(copy))
        return copy

    def _setting(self, value: Any) -> Any:
        """What holds tensors further down is taken for a cache, and left empty."""
        if isinstance(value, Tensor) or not _holds(value, Tensor, _DEPTH):
            return self._data(value, _DEPTH)
        if type(value) in (list, tuple) and all(isinstance(item, Tensor) for item in value):
            return self._data(value, _DEPTH)
        return type(value)() if type(value) in (list, dict) else None

    def _data(self, value: Any, depth: int) -> Any:
        """Containers and objects are copied."""
        if isinstance(value, Tensor):
            return self._sandbox.protect(value)
        if type(value) in PLAIN or isinstance(value, (type, FunctionType, functools.partial)):
            return value
        if not depth or isinstance(value, (nn.Module, MethodType)):
            return None
        inner = functools.partial(self._data, depth=depth - 1)
        if type(value) in (list, tuple, set):
            return type(value)(map(inner, value))
        if type(value) is dict:
            return {key: inner(item) for key, item in value.items()}
        if isinstance(value, (dict, tuple)) or not hasattr(value, "__dict__"):
            return shallow_copy(value) if isinstance(value, dict) else value
        if hasattr(value, "__del__"):
            return None
        try:
            copy = object.__new__(type(value))
        except TypeError:  # such as a member of an enum
            return value
        vars(copy).update(inner(vars(value)))
        return copy

    def _block(self, path: str, reference: Any, /, *args: Any, **kwargs: Any) -> Any:
        block = reference()  # a cycle would hold the model's weights until the next collection
        call = Call(self._host, block, MethodType(type(block).forward, block), args, kwargs)
        self._shapes.setdefault(path, {leaf: tensor.shape for leaf, tensor in call.tensors.items()})
        if len(self._shapes) == len(self._paths):
            raise _Seen
        key = type(block), call.signature, *(weight.shape for weight in block.parameters())
        if key not in self._results:
            self._results[key] = _result_of(call)
        return map_leaves(self._results[key], "", lambda _, leaf: _zeros_like(leaf, call.device))


def _result_of(call: Call) -> Any:
    """With tensors that have no data. Most blocks that cannot run on those give what they have got."""
    args, kwargs, tensors = call.replaced(lambda _, tensor: torch.empty_like(tensor, device="meta"), {}, call.options)
    try:
        frame = Call(call.host, call.block, call.forward, args, kwargs).frame()
        return frame.block.forward(*frame.args, **frame.kwargs)
    except Exception as error:
        _raise_cancel(call.host, error)
        log.debug("A block could not be run without data", exc_info=True)
        return next(iter(tensors.values()))


def _raise_cancel(host: Host, error: Exception) -> None:
    if host.process.must_raise(error) and not host.process.is_out_of_memory(error):
        raise error


def _zeros_like(leaf: Any, device: torch.device) -> Any:
    return torch.zeros(leaf.shape, dtype=leaf.dtype, device=device) if isinstance(leaf, Tensor) else leaf


def _zeros_from(layer: nn.Module, input: Tensor) -> Tensor:
    stand_in: Any = weightless_copy(layer, layer_kind(layer), live_path="")
    shape, dtype = stand_in.result(input)
    return input.new_zeros(shape, dtype=dtype)


def _holds(value: Any, kinds: Any, depth: int) -> bool:
    if isinstance(value, kinds):
        return True
    items = getattr(value, "__dict__", value)
    items = items.values() if isinstance(items, dict) else items if isinstance(items, (list, tuple)) else ()
    return bool(depth) and any(_holds(item, kinds, depth - 1) for item in items)
