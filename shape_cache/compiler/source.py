"""Rewrites Inductor's generated module as it is loaded.

Its `call` comes to take `operations` and their `owners`, one for each `Site`, and the `visit` that owns attention. It
calls them directly: the way through torch's dispatcher and back into Python costs more than a small layer does.
"""

from __future__ import annotations

import ast
from typing import Any

import torch

from .opaque import ATTENTION, WEIGHTS, Site

_OPAQUE = "torch.ops.shape_cache."
_FALLIBLE = ("torch.ops.", "aten.", "extern_kernels.", "operations[")  # all calls but those of generated kernels


def rewritten(source: str) -> tuple[str, tuple[Site, ...]]:
    """The module finds its `async_compile` and `LateFailure` as given."""
    tree = ast.parse(source)
    body = [statement for statement in tree.body if _assigned(statement) != "async_compile"]
    if len(body) != len(tree.body) - 1:
        raise ImportError("Inductor's module does not load its kernels in the known way")
    classes = (member for statement in body if isinstance(statement, ast.ClassDef) for member in statement.body)
    (call,) = (item for item in (*body, *classes) if isinstance(item, ast.FunctionDef) and item.name == "call")
    call.args.args += map(ast.arg, ("operations", "owners", "visit"))
    sites: list[Site] = []
    _call_directly(call, sites)
    _free_early(call)
    _mark_late_failures(call)
    # Unused imports would start up most of Inductor, which a restore does not need.
    used = {name for statement in body for name in _names(statement)}
    kept = (statement for statement in body if not _imports_only_others(statement, used))
    return "\n".join(ast.unparse(ast.fix_missing_locations(statement)) for statement in kept), tuple(sites)


def _call_directly(block: Any, sites: list[Site]) -> None:
    statements: list[ast.stmt] = []
    for statement in block.body:
        value = getattr(statement, "value", None)
        function = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
        if isinstance(statement, ast.With):
            _call_directly(statement, sites)
        elif function.startswith(_OPAQUE):
            assert isinstance(value, ast.Call)
            site, input, shape = _site(function, value)
            owner = f"owners[{len(sites)}]"
            if site.kind == ATTENTION:  # in a list of its own, so that they can be freed during the call
                statements += ast.parse(f"given = {input}").body
                owner, input = "visit", "given"
            statements += ast.parse(
                f"{_assigned(statement)} = operations[{len(sites)}]({owner}, {input}, {shape})"
            ).body
            sites.append(site)
            continue
        elif function.startswith("assert_") and _OPAQUE in ast.unparse(statement):
            continue  # each operation checks its own result
        statements.append(statement)
    block.body = statements


def _site(function: str, call: ast.Call) -> tuple[Site, str, str]:
    """With the source of its input and of its result's shape."""
    arguments: list[Any] = [*call.args, *(keyword.value for keyword in call.keywords)]
    if function.startswith(_OPAQUE + WEIGHTS):
        target, count, shape, dtype, device = arguments
        place = torch.device(**{keyword.arg: ast.literal_eval(keyword.value) for keyword in device.keywords})
        site, input = Site(WEIGHTS, target.value, getattr(torch, dtype.attr), None, place, count.value), "None"
    else:
        tensors, kind, target, shape, dtype, autocast = arguments
        cast = getattr(torch, autocast.attr) if isinstance(autocast, ast.Attribute) else None
        site = Site(kind.value, target.value, getattr(torch, dtype.attr), cast)
        input = ast.unparse(tensors if site.kind == ATTENTION else tensors.elts[0])
    return site, input, ast.unparse(ast.Tuple(shape.elts))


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
    return name == "given" or (name.startswith(("buf", "arg")) and name[3:4].isdigit())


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
