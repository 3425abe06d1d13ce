"""Finds the packages that define a graph's custom ops. Torch keeps no such record, so several clues are taken."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ...errors import Miss
from ..identity import module_name

_KNOWN = ("aten", "prims", "higher_order", "shape_cache")  # the key and the format fix these


def packages_of(graph: fx.GraphModule) -> list[str]:
    """By the names that `find_module` takes."""
    graphs = [part.graph for part in graph.modules() if isinstance(part, fx.GraphModule)]
    targets = {node.target for part in graphs for node in part.nodes if node.op == "call_function"}
    found = set()
    for op in (op for target in targets for op in _overloads(target) if op.namespace not in _KNOWN):
        homes = {_package(name) for name in _modules(op) if getattr(sys.modules.get(name), "__file__", None)}
        # Any other op is called as it is now.
        if not homes and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            raise Miss(f"it calls {op}, whose package cannot be found, so an update of that would go unseen")
        found |= homes
    return sorted(found - {"torch"})


def _overloads(target: Any) -> list[Any]:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, torch._ops.OpOverload) else []


def _modules(op: Any) -> Iterator[str]:
    yield op.namespace
    if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
        functions = (definition._init_fn, definition._abstract_fn)
        yield from (getattr(function, "__module__", "") for function in functions)
        return
    fake = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    files = {fake.source.rpartition(":")[0]} if fake else set()
    for name, module in sys.modules.copy().items():
        members = getattr(module, "__dict__", {})
        libraries = (value for value in list(members.values()) if type(value) is torch.library.Library)
        if members.get("__file__") in files or any(library.ns == op.namespace for library in libraries):
            yield name


def _package(module: str) -> str:
    """The outermost package around it that has a file. A ComfyUI pack is named after its folder, dots and all."""
    outer = [module[:end] for end, letter in enumerate(module) if letter == "."]
    return module_name(next((name for name in outer if getattr(sys.modules.get(name), "__file__", None)), module))
