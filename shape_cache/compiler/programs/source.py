"""Rewrites Inductor's generated module as it is loaded.

Its `call` comes to take `operations` and their `owners`, one for each `Site`, and the `visit` that owns attention. It
calls them directly: the way through torch's dispatcher and back into Python costs more than a small layer does.
"""

from __future__ import annotations

import ast
import re
from typing import Any

import torch

from ..opaque import ATTENTION, UNBIASED, WEIGHTS, Layout, Site

_OPAQUE = "torch.ops.shape_cache."
_CUSTOM = re.compile(r"'torch\.ops\.(?!aten\.|prims\.)")
_FALLIBLE = ("torch.ops.", "aten.", "extern_kernels.", "operations[")  # all calls but those of generated kernels


def rewritten(source: str) -> tuple[str, str, tuple[Site, ...]]:
    """The module, which finds `async_compile`, `as_declared` and `LateFailure` as given, and its `call` alone."""
    tree = ast.parse(source)
    body = [statement for statement in tree.body if _assigned(statement) != "async_compile"]
    if len(body) != len(tree.body) - 1:
        raise ImportError("Inductor's module does not load its kernels in the known way")
    classes = (member for statement in body if isinstance(statement, ast.ClassDef) for member in statement.body)
    (call,) = (item for item in (*body, *classes) if isinstance(item, ast.FunctionDef) and item.name == "call")
    call.args.args += map(ast.arg, ("operations", "owners", "visit"))
    sites: list[Site] = []
    _call_directly(call, sites, {})
    _free_early(call)
    _mark_late_failures(call)
    # Unused imports would start up most of Inductor, which a restore does not need.
    used = {name for statement in body for name in _names(statement)}
    kept = (statement for statement in body if not _imports_only_others(statement, used))
    module = "\n".join(ast.unparse(ast.fix_missing_locations(statement)) for statement in kept)
    return module, ast.unparse(call), tuple(sites)


def _call_directly(block: Any, sites: list[Site], layouts: dict[str | None, Layout | None]) -> None:
    statements: list[ast.stmt] = []
    for statement in block.body:
        value, name = getattr(statement, "value", None), _assigned(statement)
        function = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
        if isinstance(statement, ast.With):
            _call_directly(statement, sites, layouts)
        elif function.startswith(_OPAQUE):
            assert isinstance(value, ast.Call)
            site = _site(function, value, layouts)._replace(number=len(sites), result=str(name))
            owner = f"owners[{site.number}]"
            if site.kind == ATTENTION:  # in a list of its own, so that they can be freed during the call
                statements += ast.parse(f"given{site.number} = {site.input}").body
                owner, site = "visit", site._replace(input=f"given{site.number}")
            statements += ast.parse(f"{name} = operations[{site.number}]({owner}, {site.input}, {site.shape})").body
            layouts[name] = None if site.kind in (WEIGHTS, UNBIASED) else Layout.contiguous(site.sizes)
            sites.append(site)
            continue
        elif function.startswith("assert_") and _OPAQUE in ast.unparse(statement):
            continue  # each operation checks its own result
        elif function in ("assert_size_stride", "assert_tensor_metadata") and _CUSTOM.search(ast.unparse(statement)):
            assert isinstance(value, ast.Call)
            checked = [*map(ast.unparse, value.args)]
            statements += ast.parse(f"{checked[0]} = as_declared({', '.join(checked[:3])})").body
        elif name:
            layouts[name] = _layout(value, layouts)
        statements.append(statement)
    block.body = statements


def _site(function: str, call: ast.Call, layouts: dict[str | None, Layout | None]) -> Site:
    arguments: list[Any] = [*call.args, *(keyword.value for keyword in call.keywords)]
    if function.startswith(_OPAQUE + WEIGHTS):
        target, count, shape, dtype, device = arguments
        place = torch.device(**{keyword.arg: ast.literal_eval(keyword.value) for keyword in device.keywords})
        site = Site(WEIGHTS, target.value, getattr(torch, dtype.attr), None, place, count.value, input="None")
    else:
        tensors, kind, target, shape, dtype, autocast = arguments
        cast = getattr(torch, autocast.attr) if isinstance(autocast, ast.Attribute) else None
        site = Site(kind.value, target.value, getattr(torch, dtype.attr), cast, input=ast.unparse(tensors.elts[0]))
        if site.kind == ATTENTION:
            known = tuple(_layout(tensor, layouts) for tensor in tensors.elts)
            site = site._replace(input=ast.unparse(tensors), layouts=known)
    return site._replace(sizes=_items(shape))


def _layout(value: Any, layouts: dict[str | None, Layout | None]) -> Layout | None:
    if isinstance(value, ast.Name):
        return layouts.get(value.id)
    function = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
    if function.startswith("empty_strided"):
        return Layout(*map(_items, value.args[:2]))
    return Layout(*map(_items, value.args[1:3])) if function == "reinterpret_tensor" else None


def _items(sequence: Any) -> tuple[str, ...]:
    return tuple(map(ast.unparse, sequence.elts))


def _free_early(call: ast.FunctionDef) -> None:
    """Drops each name after its last use. Inductor never drops a buffer that it may not overwrite."""
    later: set[str] = set()

    def visit(block: Any) -> None:
        statements: list[ast.stmt] = []
        for statement in reversed(block.body):
            if isinstance(statement, ast.With):
                visit(statement)
            elif isinstance(statement, ast.Delete):
                continue
            elif isinstance(statement, (ast.Assign, ast.Expr)):
                last = sorted(name for name in _names(statement) - later if _is_tensor(name))
                statements += ast.parse(f"del {', '.join(last)}").body if last else []
            later.update(_names(statement))
            statements.append(statement)
        block.body = statements[::-1]

    visit(call)


def _is_tensor(name: str) -> bool:
    return bool(re.match(r"(buf|arg|given)\d", name))


def _mark_late_failures(call: ast.FunctionDef) -> None:
    """Arguments are overwritten only by the kernels after the last other call, so only there is a retry unsafe."""
    block: Any = call
    while inner := [statement for statement in block.body if isinstance(statement, ast.With)]:
        block = inner[-1]
    calls = (
        index
        for index, statement in enumerate(block.body)
        for node in ast.walk(statement)
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(_FALLIBLE)
    )
    start = max(calls, default=-1) + 1
    guard: Any = ast.parse("try: pass\nexcept Exception as error: raise LateFailure from error").body[0]
    guard.body += block.body[start:]
    block.body[start:] = [guard]


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _assigned(statement: ast.stmt) -> str | None:
    return getattr(statement.targets[0], "id", None) if isinstance(statement, ast.Assign) else None


def _imports_only_others(statement: ast.stmt, used: set[str]) -> bool:
    return isinstance(statement, ast.ImportFrom) and not any(
        (name.asname or name.name) in used for name in statement.names
    )
