"""One call of a region's block."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import methods
from .compiler import Frame
from .compiler.devices import portable
from .compiler.modules import has_global_hooks, has_hooks
from .coverage import Shapes
from .environment import Ambient
from .errors import Miss
from .host import Host
from .layout import is_too_broadcast, standard_alias
from .leaves import VALUES, leaves, map_leaves
from .twin import Twin, unpatched_copy


class Call:
    def __init__(
        self, host: Host, block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        declared, defaults = _parameters(type(block).forward)
        self.given_kwargs, kwargs = kwargs, host.keywords(kwargs)
        if (name := host.options_argument) in defaults and name not in (*declared[: len(args)], *kwargs):
            kwargs = {**kwargs, name: defaults[name]}  # as ControlNets leave them out; the graph needs its own
        self.host, self.block, self.forward, self.args, self.kwargs = host, block, forward, args, kwargs
        self.names = [declared[index] if index < len(declared) else f"argument {index}" for index in range(len(args))]
        given = {**dict(zip(self.names, args, strict=True)), **kwargs}
        self.options = given.pop(host.options_argument or "", None)
        # In the order of the signature, however they were passed: the first tensor holds the batch.
        ordered = {**{name: given[name] for name in declared if name in given}, **given}
        self.leaves = {path: leaf for name, value in ordered.items() for path, leaf in leaves(value, name).items()}
        self.tensors = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        self.device = next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))
        self.ambient = Ambient.now(self.device)
        self._may_fuse = host.manages_weights

    @property
    def batch(self) -> int | None:
        return next((tensor.shape[0] for tensor in self.tensors.values() if tensor.ndim), None)

    @property
    def is_captured(self) -> bool:
        """Whether the host is capturing a CUDA graph, which a build or a check would spoil."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def eager(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def check(self, scope: str) -> None:
        """Raises Miss for a call that no bucket may serve."""
        self.host.check(self, scope)
        if has_global_hooks():
            raise Miss("a patch runs inside it (a hook on all modules)")
        if any(isinstance(part, nn.Dropout) and part.training and part.p for part in self.block.modules()):
            raise Miss("it draws random numbers for a dropout; put the model in eval mode")
        if not self.tensors:
            raise Miss("it was called without a tensor")
        for name, tensor in self.tensors.items():
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
                raise Miss(f"{name} is not a plain dense tensor")
            if is_too_broadcast(tensor):
                raise Miss(f"{name} is broadcast to a size that would be too large to copy")
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*self.tensors.values(), *self.block.parameters())):
            raise Miss("gradients are being recorded; call the model under torch.no_grad() or torch.inference_mode()")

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

    @cached_property
    def circumstances(self) -> Hashable:
        """What decides, sizes apart, whether the block can be traced: its code, hooks, switches and arguments."""

        def switches(values: dict[str, Any]) -> tuple[Any, ...]:
            return tuple((name, value) for name, value in values.items() if value is None or type(value) in (bool, str))

        def helpers(values: dict[str, Any]) -> tuple[Any, ...]:
            """Such as an attention processor."""
            called = ((name, value) for name, value in values.items() if callable(value) and name != "forward")
            return tuple((name, _code_of(value), switches(getattr(value, "__dict__", {}))) for name, value in called)

        own = [part for part in self.block.modules() if not self.host.manages(part)]
        forwards = [_code_of(self.forward if part is self.block else part.forward) for part in own]
        parts = *forwards, *((has_hooks(part), switches(vars(part)), helpers(vars(part))) for part in own)
        code = frozenset(method.__code__ for cls in set(map(type, own)) for method in methods(cls))
        arguments = tuple(self.shapes.tensors.items()), switches(self.leaves), helpers(self.leaves)
        return parts, code, arguments, tuple(self.options or ())

    def scratch(self, scope: str) -> str | None:
        """The argument that the graph may store to. A whole model writes its options for its own blocks only."""
        return self.host.options_argument if scope == "whole" else None

    @cached_property
    def twin(self) -> Twin:
        dtype = next((t.dtype for t in self.tensors.values() if t.is_floating_point()), torch.float32)
        twin = Twin(self.block, self.forward, self.host, self.device, dtype, self._may_fuse)
        if twin.fused_norms and twin.has_patched_norm:
            twin = Twin(self.block, self.forward, self.host, self.device, dtype, False)
        return twin

    def _like(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        call = Call(self.host, block, forward, args, kwargs)
        call._may_fuse = self.twin.fused_norms
        return call

    def unpatched(self) -> Call:
        """The same call without the patches that run inside opaque operations. It has the same graph."""
        if not self.host.manages_weights:
            return self
        block = unpatched_copy(self.block, self.forward, self.host)
        args, kwargs, _ = self._replace(lambda _, tensor: tensor, {}, self.host.unpatched_options(self))
        return self._like(block, block.forward, args, kwargs)

    def with_tensors(self, replace: Callable[[str, Tensor], Tensor], sizes: dict[str, int] | None = None) -> Call:
        """The same call on other tensors, and on other integers if `sizes` has them."""
        args, kwargs, _ = self._replace(replace, sizes or {}, self.options)
        return self._like(self.block, self.forward, args, kwargs)

    def resized(self, example: Shapes) -> Call:
        """The same call at the sizes of `example`, with no data. It is for tracing only."""
        if example.sizes == self.shapes.sizes:
            return self
        return self.with_tensors(lambda name, tensor: tensor.new_empty(example.shape(name)), example.sizes)

    @cached_property
    def shared_frame(self) -> Frame:
        """For all uses but a new trace."""
        return self.frame()

    def drop_frame(self) -> None:
        """Before the block runs another way, since the frame may hold a copy of an argument."""
        vars(self).pop("shared_frame", None)

    def frame(self) -> Frame:
        """The arguments for a trace. The tensors are new objects, so that marking them leaves no trace."""
        options = self.host.traced_options(self)
        args, kwargs, tensors = self._replace(lambda _, tensor: standard_alias(tensor), {}, options)
        names: dict[tuple[str, Any], str] = {("args", index): name for index, name in enumerate(self.names)}
        names |= {("kwargs", name): name for name in kwargs}
        return Frame(self.twin.module, args, kwargs, tensors, names, self.shapes.sizes)

    def result_from(self, frame: Frame, result: Any, overwritten: Iterable[str]) -> Any:
        """The block's result and its effect on the caller's tensors, from those on a frame's."""
        for name in overwritten:
            if frame.tensors[name].data_ptr() != self.tensors[name].data_ptr():  # the frame had a copy
                self.tensors[name].copy_(frame.tensors[name])
            elif not self.tensors[name].is_inference():
                torch.autograd.graph.increment_version(self.tensors[name])
        originals = {id(frame.tensors[name]): tensor for name, tensor in self.tensors.items()}
        return map_leaves(result, "", lambda _, leaf: originals.get(id(leaf), leaf))

    def _replace(
        self, replace: Callable[[str, Tensor], Tensor], sizes: dict[str, int], options: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Tensor]]:
        made: dict[int, Tensor] = {}  # a tensor that is passed twice stays one tensor
        for name, tensor in self.tensors.items():
            if id(tensor) not in made:
                made[id(tensor)] = replace(name, tensor)

        def leaf(name: str, value: Any) -> Any:
            return made[id(value)] if isinstance(value, Tensor) else _resized(value, sizes.get(name))

        def argument(name: str, value: Any) -> Any:
            return options if name == self.host.options_argument else map_leaves(value, name, leaf)

        args = tuple(map(argument, self.names, self.args))
        kwargs = {name: argument(name, value) for name, value in self.kwargs.items()}
        return args, kwargs, {name: made[id(tensor)] for name, tensor in self.tensors.items()}


def _resized(value: Any, size: int | None) -> Any:
    return size if type(value) is int and size is not None else value


def _code_of(forward: Callable[..., Any]) -> Hashable:
    called = forward if hasattr(forward, "__code__") else type(forward).__call__
    return type(forward).__qualname__, getattr(called, "__code__", None)


@functools.lru_cache(maxsize=1024)
def _parameters(forward: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names that may be passed by position, and the defaults."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), {}
    names = tuple(parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)
    return names, {item.name: item.default for item in parameters if item.default is not item.empty}
