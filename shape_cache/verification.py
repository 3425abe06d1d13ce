"""Compares a bucket's result with eager's on the same call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .leaves import leaves

# The error allowed, as a share of what the block adds to its input, by the coarsest dtype in the call.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_ROUNDING_STEPS = 4  # allowed besides, in units of the result's own precision


@dataclass
class Reference:
    before: dict[str, Tensor]  # the call's tensors as they were
    expected: dict[str, Any]  # eager's result, and its tensors afterwards
    random_state: Tensor

    @classmethod
    def of(cls, call: Call) -> Reference | None:
        """Runs eager on copies. None if there is no memory for that, which leaves the bucket unverified."""
        state = _generator(call).get_rng_state(*_device(call))
        try:
            with torch.no_grad(), contextlib.suppress(torch.OutOfMemoryError):
                copy = call.with_tensors(lambda _, tensor: tensor.clone())
                expected = {**leaves(copy.eager(), "result"), **copy.tensors}
                return cls({name: tensor.clone() for name, tensor in call.tensors.items()}, expected, state)
            return None
        finally:
            _generator(call).set_rng_state(state, *_device(call))

    def mismatch(self, call: Call, result: Any) -> str | None:
        actual = {**leaves(result, "result"), **call.tensors}
        dtypes = {call.ambient.autocast, *(leaf.dtype for leaf in actual.values() if isinstance(leaf, Tensor))}
        tolerance = max((TOLERANCE[dtype] for dtype in dtypes if dtype in TOLERANCE), default=0.0)
        for name, expected in self.expected.items():
            if not isinstance(expected, Tensor):
                continue
            with contextlib.suppress(torch.OutOfMemoryError):
                if problem := self._compare(actual.get(name), expected, tolerance):
                    return f"its {name} {problem}"
        return None

    def undo(self, call: Call, overwritten: Iterable[str]) -> None:
        """Puts the call's tensors and the random state back, so that it can be run eagerly."""
        for name in overwritten:
            call.tensors[name].copy_(self.before[name])
        _generator(call).set_rng_state(self.random_state, *_device(call))

    def _compare(self, actual: Any, expected: Tensor, tolerance: float) -> str | None:
        if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return "has another shape or dtype than eager's"
        if torch.equal(actual, expected):
            return None
        if expected.dtype not in TOLERANCE:
            return None if expected.is_floating_point() or expected.is_complex() else "differs from eager's"
        finite = expected.isfinite()
        if (finite & ~actual.isfinite()).any():
            return "has NaN or infinite values where eager's has none"

        def norm(tensor: Tensor) -> float:
            return float(
                torch.linalg.vector_norm(
                    tensor.where(finite, 0), dtype=torch.promote_types(tensor.dtype, torch.float32)
                )
            )

        # In 16 bits a residual connection would hide the block's own error.
        size = norm(expected)
        changes = (
            norm(expected - old)
            for old in self.before.values()
            if old.shape == expected.shape and old.dtype == expected.dtype
        )
        error = norm(actual - expected)
        if error > tolerance * min([size, *changes]) + _ROUNDING_STEPS * torch.finfo(expected.dtype).eps * size:
            return f"differs from eager's by {error / max(size, 1e-30):.1e}"
        return None


def _generator(call: Call) -> Any:
    return torch if call.device.type == "cpu" else torch.get_device_module(call.device)


def _device(call: Call) -> list[torch.device]:
    return [] if call.device.type == "cpu" else [call.device]
