"""A bucket's executable part: Inductor's generated Python module, its kernels and its constants."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ...errors import Miss
from ...store import Blobs
from ..devices import pointed_at
from ..loading import load
from ..opaque import ALIGNMENT, Operation
from .inlining import Inline, inlined
from .kernels import BuiltKernels, StoredKernels
from .source import rewritten


class LateFailure(Exception):
    """Its cause came up in a program's last kernels, which are the ones that overwrite arguments."""

    @staticmethod
    def cause_of(error: Exception) -> Exception:
        return error.__cause__ if isinstance(error, LateFailure) and isinstance(error.__cause__, Exception) else error


class Program:
    def __init__(self, source: str, constants: dict[str, Tensor], kernels: BuiltKernels | StoredKernels) -> None:
        if _draws(source):  # verification could not repeat them without rewinding what other threads draw from
            raise Miss("it draws random numbers")
        self._source, self._constants, self._kernels = source, constants, kernels
        direct, self._call_source, self.sites = rewritten(source)
        given = {"async_compile": kernels, "as_declared": _as_declared, "LateFailure": LateFailure}
        module = load("shape_cache_program", direct, given)
        vars(module).update(constants)
        self._call: Callable[..., Sequence[Any]] = module.call
        self._needs_alignment = "async_compile.triton(" in source
        self._variants: dict[tuple[Inline | None, ...], Callable[..., Sequence[Any]]] = {}
        self._numbers: Tensor | None = None

    @classmethod
    def built(cls, source: str, constants: dict[str, Tensor]) -> Program:
        return cls(source, constants, BuiltKernels())

    @classmethod
    def restored(cls, blobs: Blobs, device: torch.device) -> Program:
        """Raises where a kernel is missing: `StoredKernels` has no way to a compiler."""
        values = safetensors.torch.load(blobs["constants"])
        source, layouts = (
            pointed_at(blobs[name].decode(), device.index or 0) for name in ("program.py", "constants.json")
        )
        constants = {
            name: torch.empty_strided(values[name].shape, stride, dtype=values[name].dtype, device=place)
            for name, (place, stride) in json.loads(layouts).items()
        }
        for name, constant in constants.items():
            constant.copy_(values[name])
        return cls(source, constants, StoredKernels(blobs))

    def blobs(self) -> Blobs:
        """Complete only after the first run, which is when Triton kernels are tuned."""
        values = {name: constant.cpu().contiguous().clone() for name, constant in self._constants.items()}
        layouts = {name: (str(constant.device), constant.stride()) for name, constant in self._constants.items()}
        return {
            "program.py": self._source.encode(),
            "constants": safetensors.torch.save(values),
            "constants.json": json.dumps(layouts).encode(),
            **self._kernels.blobs(),
        }

    def inlined(self, inlines: tuple[Inline | None, ...]) -> Program:
        """The same, with these in the place of its operations. Only a lane may call it."""
        if inlines not in self._variants:
            usual: Any = self._call
            call = inlined(self._call_source, usual.__globals__, self.sites, inlines)
            self._variants[inlines] = MethodType(call, usual.__self__) if isinstance(usual, MethodType) else call
        variant = copy.copy(self)
        variant._call = self._variants[inlines]
        return variant

    def with_numbers(self, numbers: Tensor | None) -> Program:
        """For the values that one trace has taken out of the graph."""
        variant = copy.copy(self)
        variant._numbers = numbers
        return variant

    def __call__(
        self, inputs: list[Any], operations: Sequence[Operation], owners: Sequence[Any], visit: Any
    ) -> Sequence[Any]:
        """There is an operation, and its owner, for each of `sites`. It empties `inputs`, to free copies early."""
        if self._needs_alignment:
            inputs[:] = [x.clone() if type(x) is not int and x.data_ptr() % ALIGNMENT else x for x in inputs]
        if self._numbers is not None:
            inputs.append(self._numbers)
        if _is_any_autocast_enabled():  # the casts that it asked for are in the graph already
            with torch._C._DisableAutocast():
                return self._call(inputs, operations, owners, visit)
        return self._call(inputs, operations, owners, visit)


def _as_declared(result: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Some custom ops give another layout than they tell a trace."""
    try:
        _assert_layout(result, sizes, strides)
    except AssertionError:
        if result.shape == sizes:
            return result.new_empty_strided(sizes, strides).copy_(result)
    return result


def _draws(source: str) -> bool:
    """Attention counts as seeded for its dropout, which is off."""
    called = set(re.findall(r"\baten\.(?!\w*attention)(\w+)\.(\w+)\(", source))
    tags = (getattr(getattr(getattr(torch.ops.aten, name), overload), "tags", ()) for name, overload in called)
    return any(torch.Tag.nondeterministic_seeded in its for its in tags)


_assert_layout = vars(torch._C._dynamo.guards)["assert_size_stride"]
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
