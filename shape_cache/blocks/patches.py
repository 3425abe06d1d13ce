"""Finds the patches that would run inside a block's graph. Such a block runs eagerly, and the patch is named.

They are not traced, because they read values that change with each step, and each change is a trace. Nor can
they be opaque: one may return tensors of any shape, as token merging does.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable
from typing import Any

from torch import nn

from ..compiler.modules import children, has_hooks, is_class_method, is_compiled
from ..errors import Miss
from ..util.digest import nested_code, reached
from .architecture import methods, parts
from .host import Layers

GROUPS = ("patches", "patches_replace")


def refuse(found: list[str]) -> None:
    if found:
        raise Miss(f"a patch runs inside it ({', '.join(found[:4])})")


def listed_in(options: dict[str, Any]) -> list[tuple[str, Any]]:
    """By name, the patches in `transformer_options`, which ComfyUI and Forge fill alike."""
    return [(name, used) for group in GROUPS for name, used in options.get(group, {}).items() if used]


def options_state(options: Any) -> Hashable:
    """Its entries, and its patches with whether each is in use."""
    patches, replacements = options.get("patches"), options.get("patches_replace")
    return (
        *options,
        (*patches, *map(bool, patches.values())) if patches else None,
        (*replacements, *map(bool, replacements.values())) if replacements else None,
    )


def named_by_block(block: nn.Module, layers: Layers, listed: list[tuple[str, Any]]) -> list[str]:
    """A patch in the options is inside if the block's code has its name. The others run between blocks."""
    if not listed:
        return []
    classes: set[type] = {type(part) for _, part in parts(block, layers) if not layers.manages(part)}
    return [described(name, used) for name, used in listed if any(name in _texts(cls) for cls in classes)]


def on_modules(block: nn.Module, forward: Any, layers: Layers) -> list[str]:
    found = []
    pending = [("", block)]
    for path, part in pending:
        if layers.manages(part):
            continue
        pending += [(f"{path}.{name}", child) for name, child in children(part) if not layers.manages(child)]
        if path and (has_hooks(part) or is_compiled(part)):  # the block's own hooks have run before it is called
            found.append(f"{'a hook' if has_hooks(part) else 'torch.compile'} on {path[1:]}")
        cls: type = type(part)
        state = vars(part)
        for name in sorted(_method_names(cls).intersection(state)):
            method = forward if (path, name) == ("", "forward") else state[name]
            if not is_class_method(part, name, method):
                found.append(described(f"a replaced {f'{path}.{name}'[1:]}", [method]))
    return found


def described(name: str, patches: Any) -> str:
    """With the code behind it, whose name mostly tells the node: `attn1_patch from HyperTile.patch`."""
    functions = patches.values() if isinstance(patches, dict) else patches
    functions = [function.func if isinstance(function, functools.partial) else function for function in functions]
    owners = (getattr(function, "__qualname__", type(function).__name__) for function in functions)
    return f"{name} from {' and '.join(dict.fromkeys(owner.partition('.<locals>')[0] for owner in owners))}"


@functools.lru_cache(maxsize=1024)
def _texts(cls: type) -> frozenset[str]:
    codes = (code for function in reached(methods(cls)) for code in nested_code(function.__code__))
    return frozenset(constant for code in codes for constant in code.co_consts if isinstance(constant, str))


@functools.lru_cache(maxsize=1024)
def _method_names(cls: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(cls, inspect.isfunction))
