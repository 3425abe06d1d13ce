"""What Dynamo traced: its identity, its steps, and the checks that it may become a bucket."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx

from ...buckets.trie import Step
from ...errors import Miss, Obstacles, Obstructed, Place
from ...util.digest import digest
from ..devices import portable
from ..frame import Frame
from ..opaque import ATTENTION, site_of
from ..versions import GUARDS_BOUND_METHODS

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
_STACK_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_VERSIONED_PACKAGES = frozenset({"torch", "torchvision", "einops", "builtins", "math", "operator", "_operator"})
_is_alias = vars(torch._C)["_is_alias_of"]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def input_name(node: fx.Node, frame: Frame) -> str | None:
    return frame.name_of(getattr(node.meta.get("grapharg"), "source", None))


def readable(name: str) -> str:
    return re.sub(r"\.(_modules|_parameters|_buffers|__dict__)\b", "", name)


def source_line(stack: str) -> str:
    """The model's innermost line in a stack trace, without the folders of this install."""
    for file, line, _ in reversed(_STACK_FRAME.findall(stack)):
        if not _is_library(file):
            return f"{short_file(file)}:{line}"
    return ""


def short_file(file: str) -> str:
    return "/".join(PurePath(file).parts[-2:])


def refusal(reason: str, stack: str) -> Miss:
    """With the model's lines that led to it, if the stack trace has any."""
    frames = _STACK_FRAME.findall(stack)
    callees = [*(name for _, _, name in frames[1:]), ""]
    places = frozenset(
        Place(short_file(file), int(line), callee)
        for (file, line, _), callee in zip(frames, callees, strict=False)
        if not _is_library(file)
    )
    return Obstructed(reason, Obstacles(places=places)) if places else Miss(reason)


def _is_library(file: str) -> bool:
    return file.startswith(tuple(folder + os.sep for folder in _LIBRARY_FOLDERS))


def steps(graph: fx.GraphModule) -> list[Step]:
    """The tensor operations in order. Arithmetic on sizes is left out: it varies with the policy."""
    return [
        Step(_operation(node), source_line(node.stack_trace or ""))
        for node in graph.graph.nodes
        if node.op.startswith("call_") and isinstance(value_of(node), (Tensor, tuple, list))
        and not isinstance(value_of(node), torch.Size)
    ]  # fmt: skip


def _operation(node: fx.Node) -> str:
    if site := site_of(node):
        return ATTENTION if site[0] == ATTENTION else site[1]
    return str(getattr(node.target, "__name__", node.target))


def check_guardable(frame: Frame) -> None:
    for part in () if GUARDS_BOUND_METHODS else frame.block.modules():
        for name, member in vars(part).items():
            own = getattr(type(part), name, type(part).forward)  # a pack that wraps `forward` keeps it under some name
            if type(member) is MethodType and member.__func__ is not own:
                raise Miss(f"torch {torch.__version__} would not see a change to its replaced {name}")


def check_supported(graph: fx.GraphModule, frame: Frame) -> None:
    values = map(value_of, graph.graph.nodes)
    if len({value.device for value in values if isinstance(value, Tensor) and not value.is_cpu}) > 1:
        raise Miss("it computes on more than one GPU")
    for node in graph.graph.nodes:
        value = value_of(node)
        if node.op == "placeholder" and node.meta["grapharg"].pass_arg_as_tensor:
            # Torch may then pass it in another dtype than it has traced.
            name = readable(input_name(node, frame) or node.name)
            raise Miss(f"{name} is a number or an array that torch would turn into a tensor")
        if node.op == "placeholder" and not isinstance(value, (torch._subclasses.FakeTensor, torch.SymInt)):
            name = readable(input_name(node, frame) or node.name)
            raise Miss(f"{name} is a {type(value).__name__}, which a build cannot take")
        if node.op.startswith("call_") and _operation(node).startswith("triton_kernel_wrapper"):
            raise refusal("it launches a Triton kernel of its own outside a custom op", node.stack_trace or "")
        if node.op.startswith("call_") and _operation(node).startswith("squeeze") and _may_squeeze_unbacked(node):
            # Torch takes an unbacked size not to be 1, so at batch 1 the graph would keep the dimension.
            raise Miss(f"it squeezes the batch dimension ({source_line(node.stack_trace or '')})")


def check_no_views_of_inputs(graph: fx.GraphModule) -> None:
    """For a piece. Its input may be a copy, and later statements may write to the view or to the original."""
    inputs = [value for value in map(value_of, placeholders(graph)) if isinstance(value, Tensor)]
    for node in graph.graph.output_node().all_input_nodes:
        value = value_of(node)
        if isinstance(value, Tensor) and any(it is not value and _is_alias(it, value) for it in inputs):
            raise refusal("it gives a view of its input", node.stack_trace or "")


def _may_squeeze_unbacked(node: fx.Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    shape = value_of(node.all_input_nodes[0]).shape
    dimensions: Any = node.args[1:] or node.kwargs.get("dim", range(len(shape)))
    chosen = torch.utils._pytree.tree_leaves(list(dimensions) if isinstance(dimensions, range) else dimensions)
    return any(free_unbacked_symbols(shape[dimension]) for dimension in chosen if shape)


def _function(function: Any) -> list[str]:
    """A function that Dynamo left whole. No guard covers its body, so a name and a version must fix it."""
    module = getattr(function, "__module__", None) or type(function).__module__
    package = module.partition(".")[0]
    name = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(function))
    if package not in _VERSIONED_PACKAGES:
        raise Miss(f"it calls {getattr(function, '__name__', name)}, which torch was told not to look into")
    return [module, name, str(getattr(sys.modules[package], "__version__", ""))]


def graph_digest(graph: fx.GraphModule, frame: Frame, numbers: Mapping[fx.Node, int]) -> str:
    """Equal only for graphs that take the same inputs and compute the same, in any process or install.

    `numbers` are the arguments that become an input.
    """
    return digest(_Describer(frame, numbers).graph(graph))


class _Describer:
    def __init__(self, frame: Frame, numbers: Mapping[fx.Node, int]) -> None:
        self._frame, self._numbers = frame, numbers
        self._nodes: dict[fx.Node, int] = {}
        self._symbols: dict[Any, Any] = {}

    def graph(self, graph: fx.GraphModule) -> list[Any]:
        return [self._node(graph, node) for node in graph.graph.nodes]

    def _node(self, graph: fx.GraphModule, node: fx.Node) -> list[Any]:
        self._nodes[node] = len(self._nodes)
        target: Any = node.target
        if node.op == "placeholder":
            # Stored conditions speak of arguments by name, so the name is part of the identity.
            name = input_name(node, self._frame)
            target = name if name in self._frame.tensors else None
        elif node.op in ("get_attr", "call_module"):
            target = self._constant(fx.graph_module._get_attr(graph, target))
        args = tuple(... if place == self._numbers.get(node) else item for place, item in enumerate(node.args))
        try:
            return [node.op, *map(self._value, (target, args, node.kwargs, value_of(node)))]
        except Miss as miss:
            raise refusal(str(miss), node.stack_trace or "") from None

    def _constant(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return self.graph(value)
        if isinstance(value, Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return hashlib.sha256(data).hexdigest()
        raise Miss(f"its graph holds a {type(value).__name__}, which a build cannot keep")

    def _value(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return f"%{self._nodes[value]}"
        if isinstance(value, Tensor):
            return [str(value.dtype), str(portable(value.device)), *map(self._value, (value.shape, value.stride()))]
        if isinstance(value, _SYMBOLIC):
            return self._expression(value.node.expr)
        if isinstance(value, (list, tuple)):
            return ["list" if isinstance(value, list) else "tuple", *map(self._value, value)]
        if isinstance(value, dict):
            return {str(key): self._value(item) for key, item in value.items()}
        if isinstance(value, slice):
            return ["slice", *map(self._value, (value.start, value.stop, value.step))]
        if callable(value):
            return _function(value)
        return repr(portable(value) if isinstance(value, torch.device) else value)

    def _expression(self, expression: Any) -> str:
        """With symbols numbered by first use: their own names depend on how the arguments were passed."""
        for symbol in sorted(expression.free_symbols - self._symbols.keys(), key=str):
            name = f"{symbol.name[0]}_{len(self._symbols)}"
            self._symbols[symbol] = type(symbol)(name, **symbol.assumptions0)
        return str(expression.xreplace(self._symbols))
