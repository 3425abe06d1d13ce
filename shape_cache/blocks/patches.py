"""Finds the foreign code that would run inside a block's graph. Such a block is compiled around it.

It is not traced, because it reads values that change with each step, and each change is a trace. Nor can
it be opaque: a patch may return tensors of any shape, as token merging does.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..compiler.bindings.checklist import may_keep
from ..compiler.modules import children, has_hooks, is_class_method, is_compiled
from ..errors import Obstacles, Obstructed
from ..util.digest import nested_code, reached
from .architecture import is_piece, methods, parts
from .host import Layers

GROUPS = ("patches", "patches_replace")


class Finding(NamedTuple):
    words: str
    obstacles: Obstacles = Obstacles()

    @classmethod
    def of(cls, words: str, **kinds: str) -> Finding:
        """`kinds` are the fields of its obstacles, with one name each."""
        return cls(words, Obstacles(**{kind: frozenset[Any]([name]) for kind, name in kinds.items()}))


def obstruction(found: list[Finding]) -> Obstructed | None:
    if not found:
        return None
    words = ", ".join([*dict.fromkeys(finding.words for finding in found)][:4])
    obstacles = functools.reduce(operator.or_, (finding.obstacles for finding in found), Obstacles())
    return Obstructed(f"a patch runs inside it ({words})", obstacles)


def refuse(found: list[Finding]) -> None:
    if cause := obstruction(found):
        raise cause


def is_closure(value: Any) -> bool:
    """Whether it is a function that holds more than code, such as tensors, a cache or the live options."""
    try:
        return type(value) is FunctionType and not may_keep(value)
    except ValueError:  # one of its variables is not set yet
        return True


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


def named_by_block(block: nn.Module, layers: Layers, listed: list[tuple[str, Any]]) -> list[Finding]:
    """A patch in the options is inside if the block's code has its name. The others run between blocks."""
    if not listed:
        return []
    classes: set[type] = {type(part) for _, part in parts(block, layers) if not layers.manages(part)}
    classes -= {type(block)} if is_piece(block) else set()  # its class has all the code of the whole block
    inside = ((name, used) for name, used in listed if any(name in texts_of_class(cls) for cls in classes))
    return [Finding.of(described(name, used), patches=name) for name, used in inside]


def on_modules(block: nn.Module, forward: Any, layers: Layers) -> list[Finding]:
    found = []
    pending = [("", block)]
    for path, part in pending:
        if layers.manages(part):
            continue
        pending += [(f"{path}.{name}", child) for name, child in children(part) if not layers.manages(child)]
        if path and (has_hooks(part) or is_compiled(part)):  # the block's own hooks have run before it is called
            what = "a hook" if has_hooks(part) else "torch.compile"
            found.append(Finding.of(f"{what} on {path[1:]}", paths=path[1:]))
        cls: type = type(part)
        state = vars(part)
        for name in sorted(_method_names(cls).intersection(state)):
            method = forward if (path, name) == ("", "forward") else state[name]
            if not (is_class_method(part, name, method) or method is None):
                place = f"{path}.{name}"[1:]
                words = " and ".join(layers.features_on(part)) or described(f"a replaced {place}", [method])
                found.append(Finding.of(words, paths=place))
    return found


def described(name: str, patches: Any) -> str:
    """With the code behind it, whose name mostly tells the node: `attn1_patch from HyperTile.patch`."""
    functions = patches.values() if isinstance(patches, dict) else patches
    functions = [function.func if isinstance(function, functools.partial) else function for function in functions]
    owners = (getattr(function, "__qualname__", type(function).__name__) for function in functions)
    names = dict.fromkeys(owner.partition(".<locals>")[0].removesuffix(".__get__") for owner in owners)
    packs = dict.fromkeys(filter(None, map(_pack_of, functions)))
    return f"{name} from {' and '.join(names)}" + "".join(f" in {pack}" for pack in packs)


def _pack_of(function: Any) -> str | None:
    """The folder of the node pack or the extension that it comes from."""
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    found = re.search(r"[/\\](?:custom_nodes|extensions)[/\\]([^/\\]+)", code.co_filename) if code else None
    return found[1] if found else None


def texts_of(functions: Iterable[FunctionType]) -> frozenset[str]:
    codes = (code for function in reached(functions) for code in nested_code(function.__code__))
    return frozenset(constant for code in codes for constant in code.co_consts if isinstance(constant, str))


@functools.lru_cache(maxsize=1024)
def texts_of_class(cls: type) -> frozenset[str]:
    return texts_of(methods(cls))


@functools.lru_cache(maxsize=1024)
def _method_names(cls: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(cls, inspect.isfunction))
