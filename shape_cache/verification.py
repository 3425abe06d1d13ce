"""Compares a bucket with eager on copies of a call.

Both sides run without the patches on layers and attention. Those lie outside the graph, so the graph is the same,
and a patch that keeps state sees only the real call.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .errors import summary
from .leaves import leaves

# The error allowed, as a share of what the block adds to its input, by the coarsest dtype in the call.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_ROUNDING_STEPS = 4  # allowed besides, in units of the result's own precision
_CHUNK = 2**20  # elements compared at a time, so that the comparison needs no tensor of the result's size


class Unverified(Exception):
    """The comparison could not be made, which says nothing against the bucket."""


def mismatch(call: Call, compiled: Callable[[Call], Any], overwritten: Collection[str]) -> str | None:
    """How `compiled` differs from eager on this call, if it does. The call and the random state stay as they are."""
    try:
        with torch.no_grad():
            expected = _eager(call.unpatched())  # one for each side, since eager may write to its options
            copy = call.unpatched().with_tensors(lambda name, tensor: tensor.clone() if name in overwritten else tensor)
            with _same_random_state(call.device):
                actual = {**leaves(compiled(copy), "result"), **copy.tensors}
            return _first_difference(call, actual, expected)
    except Exception as error:
        if call.host.is_out_of_memory(error):
            raise Unverified("there was no memory for the comparison") from None
        raise


def _eager(call: Call) -> dict[str, Any]:
    """Eager's result, and its arguments afterwards."""
    copy = call.with_tensors(lambda _, tensor: tensor.clone())
    try:
        with _same_random_state(call.device):
            result = copy.eager()
    except Exception as error:
        if call.host.must_raise(error):
            raise
        raise Unverified(f"the block does not run without its patches ({summary(error)})") from None
    # A copy that eager left alone is freed before the bucket runs.
    after = {
        name: old if torch.equal(old, copy.tensors[name]) else copy.tensors[name] for name, old in call.tensors.items()
    }
    return {**leaves(result, "result"), **after}


@contextlib.contextmanager
def _same_random_state(device: torch.device) -> Iterator[None]:
    generators: list[tuple[Any, list[torch.device]]] = [(torch, [])]
    if device.type != "cpu":
        generators.append((torch.get_device_module(device), [device]))
    python, states = random.getstate(), [module.get_rng_state(*where) for module, where in generators]
    try:
        yield
    finally:
        random.setstate(python)
        for (module, where), state in zip(generators, states, strict=True):
            module.set_rng_state(state, *where)


def _first_difference(call: Call, actual: dict[str, Any], expected: dict[str, Any]) -> str | None:
    dtypes = {call.ambient.autocast, *(leaf.dtype for leaf in actual.values() if isinstance(leaf, Tensor))}
    tolerance = max((TOLERANCE[dtype] for dtype in dtypes if dtype in TOLERANCE), default=0.0)
    for name, tensor in expected.items():
        if isinstance(tensor, Tensor) and (problem := _difference(call, actual.get(name), tensor, tolerance)):
            return f"its {name} {problem}"
    return None


def _difference(call: Call, actual: Any, expected: Tensor, tolerance: float) -> str | None:
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return "has another shape or dtype than eager's"
    if actual is expected or torch.equal(actual, expected):
        return None
    if expected.dtype not in TOLERANCE:
        return None if expected.is_floating_point() or expected.is_complex() else "differs from eager's"
    error = _distance(expected, actual)
    if not math.isfinite(error):
        return "has NaN or infinite values where eager's has none"
    # In 16 bits a residual connection would hide the block's own error.
    size = _distance(expected, expected.new_zeros(()).expand_as(expected))
    alike = (old for old in call.tensors.values() if (old.shape, old.dtype) == (expected.shape, expected.dtype))
    added = min([size, *(_distance(expected, old) for old in alike)])
    if error > tolerance * added + _ROUNDING_STEPS * torch.finfo(expected.dtype).eps * size:
        return f"differs from eager's by {error / max(size, 1e-30):.1e}"
    return None


def _distance(expected: Tensor, other: Tensor) -> float:
    """The norm of the difference, where `expected` is finite."""
    if expected.numel() > _CHUNK:
        longest = max(range(expected.ndim), key=expected.size)
        halves = map(_distance, expected.chunk(2, longest), other.chunk(2, longest))
        return math.hypot(*halves)
    wide = torch.promote_types(expected.dtype, torch.float32)
    difference = (expected.to(wide) - other.to(wide)).where(expected.isfinite(), 0)
    peak = float(difference.abs().max())  # scaled by it, the squares fit: not every GPU has float64
    return peak * float(torch.linalg.vector_norm(difference / peak)) if 0 < peak < math.inf else peak
