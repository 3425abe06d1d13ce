"""From a function to its syntax tree, and from generated source to a function with the same globals."""

from __future__ import annotations

import ast
import functools
import linecache
from importlib.abc import InspectLoader
from types import CodeType, FunctionType
from typing import Any

from ..util.digest import nested_code

FIRST_BODY_LINE = 3  # of a function from `function_from`


@functools.lru_cache(maxsize=1024)
def definition(code: CodeType) -> ast.FunctionDef | None:
    """None unless the file still has the very code that runs."""
    try:
        tree, codes = _parsed("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    if code not in codes:
        return None
    named = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    starts = {min([node.lineno, *(item.lineno for item in node.decorator_list)]): node for node in named}
    return starts.get(code.co_firstlineno)


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[ast.Module, set[CodeType]]:
    return ast.parse(text), set(nested_code(InspectLoader.source_to_code(text)))


def function_from(source: str, scope: dict[str, Any], file: str) -> FunctionType:
    """`source` is one `def`. Its defaults are left out."""
    module = InspectLoader.source_to_code(f"from __future__ import annotations\n{source}", file)
    *_, code = (constant for constant in module.co_consts if isinstance(constant, CodeType))
    return FunctionType(code, scope)
