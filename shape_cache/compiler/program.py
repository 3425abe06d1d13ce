"""A bucket's executable part: Inductor's generated Python module, its kernels and its constants."""

from __future__ import annotations

import ast
import contextlib
import importlib.abc
import json
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..store import Blobs
from .kernels import BuiltKernels, StoredKernels
from .opaque import run_opaque

_ALIGNMENT = 16  # bytes; generated GPU code assumes it of every input


class Program:
    def __init__(self, source: str, constants: dict[str, Tensor], kernels: BuiltKernels | StoredKernels) -> None:
        self._source, self._constants, self._kernels = source, constants, kernels
        module = ModuleType("shape_cache_program")
        vars(module).update(async_compile=kernels, run_opaque=run_opaque)
        # The way through torch's dispatcher and back into Python costs more than a small layer does.
        _Loader(source.replace("= torch.ops.shape_cache.opaque.default(", "= run_opaque(")).exec_module(module)
        vars(module).update(constants)
        self._call = module.call

    @classmethod
    def built(cls, source: str, constants: dict[str, Tensor]) -> Program:
        return cls(source, constants, BuiltKernels())

    @classmethod
    def restored(cls, blobs: Blobs) -> Program:
        """Raises where a kernel is missing: `StoredKernels` has no way to a compiler."""
        values = safetensors.torch.load(blobs["constants"])
        constants = {
            name: torch.empty_strided(values[name].shape, stride, dtype=values[name].dtype, device=device)
            for name, (device, stride) in json.loads(blobs["constants.json"]).items()
        }
        for name, constant in constants.items():
            constant.copy_(values[name])
        return cls(blobs["program.py"].decode(), constants, StoredKernels(blobs))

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

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        arguments = [item.clone() if _is_misaligned(item) else item for item in inputs]
        # The casts that autocast asked for are in the graph already.
        with torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else contextlib.nullcontext():
            results: Sequence[Any] = self._call(arguments)
        return results


def _is_misaligned(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.is_cpu and item.data_ptr() % _ALIGNMENT != 0


class _Loader(importlib.abc.InspectLoader):
    """Loads the module with its `async_compile` left as given, and without its unused imports.

    Those would start up most of Inductor, which a restore does not need.
    """

    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        tree = ast.parse(self._source)
        body = [statement for statement in tree.body if not _assigns(statement, "async_compile")]
        if len(body) != len(tree.body) - 1:
            raise ImportError("Inductor's module does not load its kernels in the known way")
        used = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
        return "\n".join(ast.unparse(statement) for statement in body if not _imports_only_others(statement, used))


def _assigns(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Assign) and [getattr(target, "id", None) for target in statement.targets] == [name]


def _imports_only_others(statement: ast.stmt, used: set[str]) -> bool:
    return isinstance(statement, ast.ImportFrom) and not any(
        (name.asname or name.name) in used for name in statement.names
    )
