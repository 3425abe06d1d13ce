"""Finds the patches that would run inside a block's graph. Such a block runs eagerly, and the patch is named.

They are not traced, because a trace would make a patch's strength a constant, and each change of it a build. Nor can
they be opaque: one may return tensors of any shape, as token merging does.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ..shape_cache.architecture import methods, parts
from ..shape_cache.call import Call
from ..shape_cache.compiler.modules import children, has_hooks, is_compiled
from ..shape_cache.digest import nested_code, reached
from ..shape_cache.host import Host
from ..shape_cache.twin import is_class_method
from . import attention, attention_patches


def inside_block(call: Call) -> list[str]:
    """A patch in the options is inside if the block's code has its name. The others run between blocks."""
    found = _on_modules(call)
    if (
        isinstance(call.options, dict)
        and _listed(call.options)
        and (listed := _listed(attention_patches.without(call)))
    ):
        classes: set[type] = {type(part) for _, part in parts(call.block, call.host) if not call.host.manages(part)}
        found += [_described(name, used) for name, used in listed if any(name in _texts(cls) for cls in classes)]
    return found


def inside_model(call: Call) -> list[str]:
    options = call.options or {}
    found = _on_modules(call) + [_described(name, used) for name, used in _listed(options)]
    if any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()):
        found.append("a diffusion model wrapper")
    if attention.OVERRIDE in options:  # it may read the block index, which a whole graph never sets
        found.append("an attention override")
    return found


def object_patch(patcher: Any, model: nn.Module, path: str, host: Host) -> str | None:
    """What the patcher has swapped in the block at `path` of its diffusion model, managed layers apart."""
    prefix = ".".join(filter(None, ("diffusion_model", path))) + "."
    for key in getattr(patcher, "object_patches", ()):
        if key.startswith(prefix) and not _concerns_a_layer(model, key.split(".")[1:], host):
            return f"an object patch on {key.removeprefix(prefix)}"
    return None


def _concerns_a_layer(module: Any, names: list[str], host: Host) -> bool:
    for name in names:
        module = getattr(module, name, None)
        if host.manages(module):
            return True
    return False


def _listed(options: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, used) for group in attention_patches.GROUPS for name, used in options.get(group, {}).items() if used]


def _on_modules(call: Call) -> list[str]:
    found = []
    pending = [("", call.block)]
    for path, part in pending:
        if call.host.manages(part):
            continue
        pending += [(f"{path}.{name}", child) for name, child in children(part) if not call.host.manages(child)]
        if path and (has_hooks(part) or is_compiled(part)):  # the block's own hooks have run before it is called
            found.append(f"{'a hook' if has_hooks(part) else 'torch.compile'} on {path[1:]}")
        cls: type = type(part)
        state = vars(part)
        for name in sorted(_method_names(cls).intersection(state)):
            method = call.forward if (path, name) == ("", "forward") else state[name]
            if not is_class_method(part, name, method):
                found.append(_described(f"a replaced {f'{path}.{name}'[1:]}", [method]))
    return found


def _described(name: str, patches: Any) -> str:
    """With the code behind it, whose name mostly tells the node: `attn1_patch from HyperTile.patch`."""
    functions = patches.values() if isinstance(patches, dict) else patches
    owners = (getattr(function, "__qualname__", type(function).__name__) for function in functions)
    return f"{name} from {' and '.join(dict.fromkeys(owner.partition('.<locals>')[0] for owner in owners))}"


@functools.lru_cache(maxsize=1024)
def _texts(cls: type) -> frozenset[str]:
    codes = (code for function in reached(methods(cls)) for code in nested_code(function.__code__))
    return frozenset(constant for code in codes for constant in code.co_consts if isinstance(constant, str))


@functools.lru_cache(maxsize=1024)
def _method_names(cls: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(cls, inspect.isfunction))
