"""The one operation that a graph uses to call out to live code: a host's layer or its attention."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from ..errors import Miss

Server = Callable[[str, str, list[Tensor]], Tensor]


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def opaque(kind: str, target: str, tensors: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    """In traced code: leave `target` to the current server, promising a contiguous result."""
    # Autocast is recorded here, per operation, because a block may switch it for a part of itself.
    result: Tensor = torch.ops.shape_cache.opaque.default(
        tensors, kind, target, shape, dtype, autocast_dtype(tensors[0])
    )
    return result


@contextlib.contextmanager
def serving(server: Server | None) -> Iterator[None]:
    """Has `server` answer the opaque operations of graphs that this thread runs. With None they give zeros."""
    token = _server.set(server)
    try:
        yield
    finally:
        _server.reset(token)


@contextlib.contextmanager
def watching_writes(tensor: Tensor, objection: str) -> Iterator[Tensor]:
    """For a server: a copy of `tensor`, and a Miss if the copy is written to. Comparing values would stall a GPU."""
    with torch.inference_mode(False), torch.no_grad():  # only ordinary tensors count their writes
        copy = tensor.clone()
    version = copy._version
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):  # nor inside an operation
        yield copy
    if copy._version != version:
        raise Miss(objection)


def raised_outside_graph(error: Exception) -> bool:
    """Whether the error comes from an opaque operation, and so from the host's layer or a patch."""
    return any(frame.f_code is run_opaque.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _run(
    tensors: list[Tensor], kind: str, target: str, shape: list[int], dtype: torch.dtype, autocast: torch.dtype | None
) -> Tensor:
    server = _server.get()
    if server is None:
        return tensors[0].new_zeros(shape, dtype=dtype)
    # A compiled graph runs with autocast off.
    with contextlib.nullcontext() if autocast is None else torch.autocast(tensors[0].device.type, autocast):
        result = server(kind, target, tensors)
    if (result.dtype, result.device, list(result.shape)) != (dtype, tensors[0].device, shape):
        raise TypeError(
            f"{target if kind == 'layer' else kind} returned {result.dtype} {list(result.shape)} on {result.device}, "
            f"where the graph expects {dtype} {shape} on {tensors[0].device}"
        )
    if result.storage_offset() or not result.is_contiguous():
        return result.clone(memory_format=torch.contiguous_format)
    return result


def _fake(
    tensors: list[Tensor], kind: str, target: str, shape: list[int], dtype: torch.dtype, autocast: torch.dtype | None
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


# The package can be imported twice, as a node pack and through pip; both copies use one operation.
if not hasattr(torch.ops.shape_cache, "opaque"):
    # Not `custom_op`: its wrappers cost more per call than a small layer does.
    _library = torch.library.Library("shape_cache", "FRAGMENT")
    _library.define(
        "opaque(Tensor[] tensors, str kind, str target, SymInt[] shape, ScalarType dtype, ScalarType? autocast)"
        " -> Tensor"
    )
    _library.impl("opaque", _run, "CompositeExplicitAutograd")
    torch.library.register_fake("shape_cache::opaque", _fake, lib=_library)

run_opaque = vars(torch.ops.shape_cache.opaque).setdefault("run", _run)
_server: ContextVar[Server | None] = vars(torch.ops.shape_cache.opaque).setdefault("server", ContextVar("server"))
