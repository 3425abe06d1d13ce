"""What an expression or a statement is, as far as its spelling tells."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator

_FACTS = ("shape", "ndim", "dtype", "device")
_ASKING_METHODS = ("get", "size", "dim", "numel")
_ASKING_FUNCTIONS = ("len", "isinstance", "getattr", "hasattr")
_CONTAINER_METHODS = ("append", "extend", "insert", "update", "pop", "setdefault", "clear")
VIEWS = (
    *("view", "reshape", "transpose", "permute", "movedim", "squeeze", "unsqueeze", "flatten", "unflatten"),
    *("chunk", "split", "unbind", "expand", "rearrange"),
)
MOSTLY_IDLE = ("contiguous", "to", "type_as", "cast_to", "slice")


def is_clerical(node: ast.AST | None) -> bool:
    """Whether it only looks things up and puts them together. It has no effect, and reads no tensor's values."""
    match node:
        case None | ast.Name() | ast.Constant():
            return True
        case ast.Attribute(value) | ast.Starred(value):
            return is_clerical(value)
        case ast.Tuple(items) | ast.List(items):
            return all(map(is_clerical, items))
        case ast.Dict(keys, values):
            return all(map(is_clerical, (*keys, *values)))
        case ast.Subscript(value, index):
            return is_size(node) or (is_clerical(value) and isinstance(index, ast.Constant))
        case ast.Call(ast.Attribute(value, name), args, []) if name in _ASKING_METHODS:
            return all(map(is_clerical, (value, *args)))
        case ast.Call(ast.Name(name), args, []) if name in _ASKING_FUNCTIONS:
            return all(map(is_clerical, args))
        case ast.Compare(left, operators, others):
            by_identity = all(isinstance(item, (ast.Is, ast.IsNot, ast.In, ast.NotIn)) for item in operators)
            return all(map(is_clerical if by_identity else is_size, (left, *others)))
        case ast.BoolOp(_, values):
            return all(map(is_clerical, values))
        case ast.UnaryOp(ast.Not(), value):
            return is_clerical(value)
        case ast.IfExp(test, body, orelse):
            return all(map(is_clerical, (test, body, orelse)))
    return is_size(node)


def is_size(node: ast.AST | None) -> bool:
    """A constant, a setting, a fact about a tensor, or arithmetic on those."""
    match node:
        case None | ast.Constant():
            return True
        case ast.Attribute(value):
            return is_clerical(value)
        case ast.Subscript(ast.Attribute(value, "shape"), index):
            return is_clerical(value) and is_size(index)
        case ast.Slice(lower, upper, step):
            return all(map(is_size, (lower, upper, step)))
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)) if name in ("size", "dim", "numel", "len"):
            return all(map(is_clerical, (node.func, *node.args))) and not node.keywords
        case ast.BinOp(left, _, right):
            return is_size(left) and is_size(right)
        case ast.UnaryOp(_, value):
            return is_size(value)
    return False


def asks_about_tensors(node: ast.AST) -> bool:
    return any(isinstance(item, ast.Attribute) and item.attr in (*_FACTS, "size") for item in ast.walk(node))


def batch_named(statement: ast.stmt) -> str | None:
    """The variable that it sets to a tensor's first size, as in `batch, tokens, _ = x.shape`."""
    match statement:
        case ast.Assign([ast.Name(name) | ast.Tuple([ast.Name(name), *_])], value):
            text = ast.unparse(value.elts[0] if isinstance(value, ast.Tuple) else value)
            return name if re.search(r"\.(shape(\[0?(:-?\d)?])?|size\(0?\))$", text) else None
    return None


def stores_to_objects(node: ast.AST) -> bool:
    """To an attribute or a container. Storing to a slice is taken for an operation on a tensor."""
    for item in ast.walk(node):
        match item:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                return True
            case ast.Subscript(slice=ast.Constant(str()) | ast.Name(), ctx=ast.Store() | ast.Del()):
                return True
            case ast.Call(ast.Attribute(attr=name)) if name in _CONTAINER_METHODS:
                return True
    return False


def names(node: ast.AST, *contexts: type) -> Iterator[str]:
    return (item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, contexts))


def attributes_of(owner: str, trees: Collection[ast.AST]) -> set[str] | None:
    """Those that the code reads from this variable. None if it also hands the object itself on."""
    found: set[str] = set()
    uses = 0
    for item in (item for tree in trees for item in ast.walk(tree)):
        match item:
            case ast.Name(name):
                uses += name in (owner, "super")
            case ast.Attribute(ast.Name(name), attribute) if name == owner:
                found.add(attribute)
                uses -= 1
            case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name(name), ast.Constant(str(attribute)), *_]):
                found.update([attribute] * (name == owner))
                uses -= name == owner
    return None if uses else found


def callee_of(call: ast.Call) -> tuple[str | None, str]:
    """The variable from which the function is reached, and the function's own name."""
    function: ast.expr = call.func
    name = getattr(function, "attr", None) or getattr(function, "id", "")
    while isinstance(function, (ast.Attribute, ast.Subscript)):
        function = function.value
    return getattr(function, "id", None), name
