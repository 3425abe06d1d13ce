"""Compares a bucket with eager, in no more of the device's memory than the block itself takes.

Both sides run without the patches on layers and attention. Those lie outside the graph, so the graph is the same,
and a patch that keeps state sees only the real call. They run one after the other on the call's own tensors, while
copies of those, and what is to be compared, wait in main memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compiler import LateFailure
from ..errors import summary
from .call import Call
from .copies import unpatched, with_tensors
from .leaves import leaves
from .stash import Stash, stashed

# The error allowed, as a share of what the block adds to its input, by the coarsest dtype in the call.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_ROUNDING_STEPS = 4  # allowed besides, in units of the result's own precision
_FEW_TOKENS = 512
_CHUNK = 2**20  # elements compared at a time, so that the comparison needs no tensor of the result's size


class Unverified(Exception):
    """The comparison could not be made, which says nothing against the bucket."""


class NoRoom(Unverified):
    pass


def mismatch(call: Call, compiled: Callable[[Call], Any]) -> str | None:
    """How `compiled` differs from eager on this call, if it does. The call and its layers stay as they are."""
    try:
        with torch.no_grad():
            before = Stash(call.tensors)
            expected = _outcome(call, before, _eager)
            actual = _outcome(call, before, compiled)
            return _first_difference(call, actual, expected)
    except Exception as error:
        if not call.host.process.is_out_of_memory(LateFailure.cause_of(error)):
            raise
    raise NoRoom("there was no memory for the comparison")


def shortened(call: Call) -> Call | None:
    """The same call on the first of its tokens, for a job that fits only compiled."""
    longest = max((size for tensor in call.tensors.values() for size in tensor.shape[:-1]), default=0)
    if longest < 2 * _FEW_TOKENS:
        return None

    def first(_: str, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(_FEW_TOKENS if size == longest else None) for size in tensor.shape[:-1])].clone()

    return with_tensors(call, first)


def _outcome(call: Call, before: Stash, run: Callable[[Call], Any]) -> dict[str, Any]:
    """The result, and the arguments afterwards. Each side has its own options, since eager may write to them."""
    changed, rewind = list(call.tensors), call.host.layers.rewinder(list(call.twin.layers.values()))
    try:
        result = leaves(run(with_tensors(unpatched(call), lambda _, tensor: tensor)), "result")
        changed = [name for name, tensor in call.tensors.items() if not _equal(tensor, before.copies[name])]
        after = {**result, **{name: call.tensors[name] for name in changed}}
        return before.copies | {name: stashed(leaf) for name, leaf in after.items() if isinstance(leaf, Tensor)}
    finally:
        before.put_back(changed)
        rewind()


def _eager(call: Call) -> Any:
    try:
        return call.eager()
    except Exception as error:
        if call.host.process.must_raise(error):
            raise
        raise Unverified(f"the block does not run without its patches ({summary(error)})") from None


def _first_difference(call: Call, actual: dict[str, Any], expected: dict[str, Any]) -> str | None:
    dtypes = {call.ambient.autocast, *(leaf.dtype for leaf in actual.values() if isinstance(leaf, Tensor))}
    tolerance = max((TOLERANCE[dtype] for dtype in dtypes if dtype in TOLERANCE), default=0.0)
    for name, tensor in expected.items():
        if isinstance(tensor, Tensor) and (problem := _difference(call, actual.get(name), tensor, tolerance)):
            return f"its {name} {problem}"
    return None


def _difference(call: Call, actual: Any, expected: Tensor, tolerance: float) -> str | None:
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return "has another shape or dtype than the uncompiled one"
    if actual is expected or torch.equal(actual, expected):
        return None
    if expected.dtype not in TOLERANCE:
        return None if expected.is_floating_point() or expected.is_complex() else "differs from the uncompiled one"
    error = _distance(expected, actual, call.device)
    if not math.isfinite(error):
        return "has NaN or infinite values where the uncompiled one has none"
    # In 16 bits a residual connection would hide the block's own error.
    size = _distance(expected, None, call.device)
    alike = (old for old in call.tensors.values() if (old.shape, old.dtype) == (expected.shape, expected.dtype))
    added = min([size, *(_distance(expected, old, call.device) for old in alike)])
    if error > tolerance * added + _ROUNDING_STEPS * torch.finfo(expected.dtype).eps * size:
        return f"differs from the uncompiled one by {error / max(size, 1e-30):.1e}"
    return None


def relative_difference(expected: Tensor, actual: Tensor) -> float:
    return _distance(expected, actual, expected.device) / max(_distance(expected, None, expected.device), 1e-30)


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return all(torch.equal(one, other) for one, other in _chunks(tensor, copy, tensor.device))


def _distance(expected: Tensor, other: Tensor | None, device: torch.device) -> float:
    """The norm of the difference, where `expected` is finite. None stands for zeros."""
    wide, norms = torch.promote_types(expected.dtype, torch.float32), []
    for one, another in _chunks(expected, expected if other is None else other, device):
        difference = (one.to(wide) - (0 if other is None else another.to(wide))).where(one.isfinite(), 0)
        peak = float(difference.abs().max())  # scaled by it, the squares fit: not every GPU has float64
        norms.append(peak * float(torch.linalg.vector_norm(difference / peak)) if 0 < peak < math.inf else peak)
    return math.hypot(*norms)


def _chunks(one: Tensor, other: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts of two tensors, on the device."""
    if one.numel() > _CHUNK:
        outermost = next(dimension for dimension, size in enumerate(one.shape) if size > 1)
        for halves in zip(one.chunk(2, outermost), other.chunk(2, outermost), strict=True):
            yield from _chunks(*halves, device)
    elif one.numel():
        yield one.to(device), other.to(device)
