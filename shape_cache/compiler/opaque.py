"""The operations by which a graph calls out to live code: a host's layer, its attention, or a norm's weights.

They exist only for tracing and code generation. `source` turns each into a call of an `Operation`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .isolation import checkpoint

ALIGNMENT = 16  # bytes; generated GPU code assumes it of every tensor
WEIGHTS = "weights"
ATTENTION = "attention"
UNBIASED = "unbiased"  # a convolution that gives its result and its bias apart

# It gets its owner, its input and the shape that was promised, and gives a contiguous tensor of that shape.
# For attention the input is a list, which it may empty. For weights it is None, and the result is a list.
Operation = Callable[[Any, Any, tuple[int, ...]], Any]


class Layout(NamedTuple):
    """As source."""

    sizes: tuple[str, ...]
    strides: tuple[str, ...]

    @classmethod
    def contiguous(cls, sizes: tuple[str, ...]) -> Layout:
        inner = (sizes[index + 1 :] for index in range(len(sizes)))
        return cls(sizes, tuple(map(product, inner)))


def product(sizes: Sequence[str]) -> str:
    return " * ".join(f"({size})" for size in sizes[::-1]) or "1"


def written(items: Iterable[str]) -> str:
    """The source of a tuple."""
    return f"({''.join(f'{item}, ' for item in items)})"


class Site(NamedTuple):
    """One place at which a program calls out."""

    kind: str  # "layer", WEIGHTS, ATTENTION, UNBIASED, or a host's own kind, which is called like a layer
    target: str  # the path of a layer, or the host's description of an attention call
    dtype: torch.dtype
    autocast: torch.dtype | None = None
    device: torch.device | None = None  # these two are for weights
    tensors: int = 1
    # The rest is source, in the program's own variables.
    number: int = 0
    result: str = ""
    input: str = ""
    sizes: tuple[str, ...] = ()  # of the result
    layouts: tuple[Layout | None, ...] = ()  # of attention's tensors, where the program says them

    @property
    def shape(self) -> str:
        return written(self.sizes)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def opaque(kind: str, target: str, tensors: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    """In traced code: leave `target` to live code, promising a contiguous result."""
    # Autocast is recorded here, per operation, because a block may switch it for a part of itself.
    result: Tensor = torch.ops.shape_cache.opaque.default(
        tensors, kind, target, shape, dtype, autocast_dtype(tensors[0])
    )
    return result


def fetch_weights(path: str, count: int, shape: Sequence[int], like: Tensor) -> list[Tensor]:
    """In traced code: a live norm's weight, and with a `count` of 2 its bias. The graph only reads them."""
    weights: list[Tensor] = torch.ops.shape_cache.weights.default(path, count, list(shape), like.dtype, like.device)
    return weights


def site_of(node: fx.Node) -> tuple[str, str] | None:
    """The kind and the target of a node that calls out."""
    if node.target is torch.ops.shape_cache.weights.default:
        return WEIGHTS, str(node.args[0])
    is_call = node.target in (torch.ops.shape_cache.opaque.default, torch.ops.shape_cache.unbiased.default)
    return (str(node.args[1]), str(node.args[2])) if is_call else None


def kind_of(node: fx.Node) -> str | None:
    site = site_of(node)
    return site and site[0]


def zeros(site: Site) -> Operation:
    """For a run whose result nobody needs."""

    def operation(_: Any, input: Any, shape: tuple[int, ...]) -> Any:
        checkpoint()
        if site.kind == WEIGHTS:
            return [torch.zeros(shape, dtype=site.dtype, device=site.device) for _ in range(site.tensors)]
        result = (input[0] if site.kind == ATTENTION else input).new_zeros(shape, dtype=site.dtype)
        return [result, result.new_zeros(shape[1])] if site.kind == UNBIASED else result

    return operation


def watched_copy(tensor: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    """With a function that tells whether it has been written to. Comparing values would stall a GPU."""
    with torch.inference_mode(False), torch.no_grad():  # only ordinary tensors count their writes
        copy = tensor.clone()
    version = copy._version
    return copy, lambda: copy._version != version


def _untraced(*arguments: Any) -> Any:
    if arguments[-1] == torch.device("meta"):  # weights, for which no tensor among the arguments says so
        return _fake_weights(*arguments)
    raise RuntimeError("this operation runs only as a part of a build")


def _fake(
    tensors: list[Tensor], kind: str, target: str, shape: list[int], dtype: torch.dtype, autocast: torch.dtype | None
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


def _fake_unbiased(*arguments: Any) -> list[Tensor]:
    result = _fake(*arguments)
    return [result, result.new_empty(result.shape[1])]


def _fake_weights(target: str, count: int, shape: list[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for _ in range(count)]


_CALL = "(Tensor[] tensors, str kind, str target, SymInt[] shape, ScalarType dtype, ScalarType? autocast)"
_SCHEMAS: dict[str, tuple[str, Callable[..., Any]]] = {
    "opaque": (f"{_CALL} -> Tensor", _fake),
    UNBIASED: (f"{_CALL} -> Tensor[]", _fake_unbiased),
    WEIGHTS: ("(str target, int count, int[] shape, ScalarType dtype, Device device) -> Tensor[]", _fake_weights),
}
_library = torch.library.Library("shape_cache", "FRAGMENT")
for _name, (_schema, _fake_kernel) in _SCHEMAS.items():
    if not hasattr(torch.ops.shape_cache, _name):  # the package can be imported twice, as a node pack and through pip
        _library.define(_name + _schema)
        _library.impl(_name, _untraced, "CompositeExplicitAutograd")
        torch.library.register_fake(f"shape_cache::{_name}", _fake_kernel, lib=_library)
