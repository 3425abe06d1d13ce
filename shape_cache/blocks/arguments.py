"""The arguments of one call of a block, by name, and torch's state at that call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..buckets.coverage import Shapes
from ..compiler.devices import portable
from ..compiler.environment import Ambient
from .leaves import VALUES, leaves, map_leaves


class Arguments:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options_name: str | None) -> None:
        """`function` is the `forward` of the block's class. `options_name` is that of the host's own argument."""
        declared, defaults = _parameters(function)
        if (name := options_name) in defaults and name not in (*declared[: len(args)], *kwargs):
            kwargs = {**kwargs, name: defaults[name]}  # as ControlNets leave them out; the graph needs its own
        self.args, self.kwargs, self._options_name = args, kwargs, options_name
        self.names = [declared[index] if index < len(declared) else f"argument {index}" for index in range(len(args))]
        given = {**dict(zip(self.names, args, strict=True)), **kwargs}
        self.options = given.pop(options_name or "", None)
        # In the order of the signature, however they were passed: the first tensor holds the batch.
        ordered = {**{name: given[name] for name in declared if name in given}, **given}
        self.leaves = {path: leaf for name, value in ordered.items() for path, leaf in leaves(value, name).items()}
        self.tensors = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        self.device = next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))
        self.ambient = Ambient.now(self.device)

    @property
    def batch(self) -> int | None:
        return next((tensor.shape[0] for tensor in self.tensors.values() if tensor.ndim), None)

    @property
    def is_captured(self) -> bool:
        """Whether the host is capturing a CUDA graph, which a build or a check would spoil."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @cached_property
    def signature(self) -> Hashable:
        """Equal for calls with the same key and `shapes`, and cheaper to make than either."""
        return self.ambient, *(
            (name, leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else (name, repr(leaf))
            for name, leaf in self.leaves.items()
            if isinstance(leaf, (Tensor, *VALUES))
        )

    @cached_property
    def shapes(self) -> Shapes:
        sizes = {f"{name}:{index}": size for name, t in self.tensors.items() for index, size in enumerate(t.shape)}
        return Shapes(
            tensors={
                name: f"a {t.ndim}-d {str(t.dtype).removeprefix('torch.')} tensor on {portable(t.device)}"
                for name, t in self.tensors.items()
            },
            values={name: repr(leaf) for name, leaf in self.leaves.items() if isinstance(leaf, VALUES)},
            sizes={**sizes, **{name: leaf for name, leaf in self.leaves.items() if type(leaf) is int}},
        )

    def replaced(
        self, replace: Callable[[str, Tensor], Tensor], sizes: dict[str, int], options: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Tensor]]:
        """The arguments on other tensors, integers and options; and those tensors by name."""
        made: dict[int, Tensor] = {}  # a tensor that is passed twice stays one tensor
        for name, tensor in self.tensors.items():
            if id(tensor) not in made:
                made[id(tensor)] = replace(name, tensor)

        def leaf(name: str, value: Any) -> Any:
            return made[id(value)] if isinstance(value, Tensor) else _resized(value, sizes.get(name))

        def argument(name: str, value: Any) -> Any:
            return options if name == self._options_name else map_leaves(value, name, leaf)

        args = tuple(map(argument, self.names, self.args))
        kwargs = {name: argument(name, value) for name, value in self.kwargs.items()}
        return args, kwargs, {name: made[id(tensor)] for name, tensor in self.tensors.items()}


def _resized(value: Any, size: int | None) -> Any:
    return size if type(value) is int and size is not None else value


@functools.lru_cache(maxsize=1024)
def _parameters(forward: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names that may be passed by position, and the defaults."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), {}
    names = tuple(parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)
    return names, {item.name: item.default for item in parameters if item.default is not item.empty}
