"""A function as a graph of small statements, each with one call at most, and each able to run by itself."""

from __future__ import annotations

import ast
import copy
import functools
import itertools
import logging
import textwrap
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from . import syntax
from .source import definition, function_from

log = logging.getLogger("shape_cache")

RESULT, CALL, CLASS, PART = "result_", "call_live_", "class_", "part_"  # variables of the rewritten function
NO_CALL = "="  # in a `Place`, for the statements on its line that call nothing
_REFUSED = (ast.Lambda, ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.NamedExpr, ast.ClassDef)
_REFUSED_STATEMENTS = (ast.Import, ast.ImportFrom, ast.Try, ast.Match)
_LOOK_AT_FRAMES = {"locals", "vars", "eval", "exec", "dir"}


class _Unsplittable(Exception):
    pass


@dataclass(eq=False)
class Node:
    trees: list[ast.stmt]  # the local functions that it calls, and last the statement
    lines: range  # in the original file
    reads: list[str]
    writes: list[str]
    next: Node | None  # None after the last, when RESULT is set
    needed: frozenset[str]  # the variables that it or a later one reads
    call: ast.Call | None = None  # if that is all that it does
    # For an `if`: what sets RESULT to its condition, and where each answer leads.
    test: Node | None = None
    branches: dict[bool, Node | None] = field(default_factory=dict)
    inner: list[Node] = field(default_factory=list)

    @functools.cached_property
    def is_clerical(self) -> bool:
        match self.trees:
            case [ast.Assign(targets, value)]:
                stored = [item for target in targets for item in ast.walk(target) if isinstance(item, ast.expr)]
                return syntax.is_clerical(value) and all(isinstance(item, (ast.Name, ast.Tuple)) for item in stored)
        return False

    @property
    def source(self) -> str:
        return "\n".join(map(ast.unparse, self.trees))


class _SelfContained(ast.NodeTransformer):
    """Rewrites what would not work outside the function."""

    def __init__(self, first: str | None) -> None:
        self._first = first

    def visit_Delete(self, node: ast.Delete) -> ast.stmt:
        if not all(isinstance(target, ast.Name) for target in node.targets):
            raise _Unsplittable
        freed = ast.parse(" = ".join([*map(ast.unparse, node.targets), "None"])).body[0]
        return ast.copy_location(freed, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "id", None) == "super" and not node.args and self._first:
            node.args = [ast.Name(name, ast.Load()) for name in (CLASS, self._first)]
        return self.generic_visit(node)


def needed_by(node: Node | None) -> frozenset[str]:
    return node.needed if node else frozenset([RESULT])


class Flow:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        code, tree = function.__code__, copy.deepcopy(tree)
        self.scope, self.file, self.name = function.__globals__, code.co_filename, code.co_name
        self.parameters = [item.arg for item in ast.walk(tree.args) if isinstance(item, ast.arg)]
        self.positional = code.co_varnames[: code.co_argcount]
        self._local_functions = {item.name: item for item in tree.body if isinstance(item, ast.FunctionDef)}
        self.variables = {*code.co_varnames, *code.co_cellvars} - set(self._local_functions)
        self._check(tree, code)
        _SelfContained(self.parameters[0] if code.co_freevars else None).visit(tree)
        self.variables |= {RESULT, CLASS}
        self._numbers = itertools.count()
        self.nodes: list[Node] = []
        self.first = self._chain([*tree.body, ast.copy_location(ast.Return(None), tree.body[-1])], None)
        self.reassigned = {name for node in self.nodes for name in node.writes}
        self.batches = {syntax.batch_named(node.trees[-1]) for node in self.nodes}
        ways = [(node, way) for node in self.nodes if not node.test for way in {True, not node.call}]
        self._functions = {(node, way): self._function(node, is_direct=way) for node, way in ways}
        found = ", ".join(f"{name!r}: {name}" for name in self.parameters)
        self._reader = function_from(f"def {self.name}({ast.unparse(tree.args)}): return {{{found}}}", {}, self.file)

    def at_start(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The variables at the start of a call."""
        reader = FunctionType(self._reader.__code__, {}, argdefs=function.__defaults__)
        reader.__kwdefaults__ = function.__kwdefaults__
        values: dict[str, Any] = reader(*args, **kwargs)
        values[CLASS] = function.__closure__[0].cell_contents if function.__closure__ else None
        return values

    def run(self, node: Node, values: dict[str, Any], call: Any = None) -> None:
        """With `call`, a node's call is left to that, which gets the function and then its arguments."""
        function = self._functions[node, call is None]
        values.update(zip(node.writes, function(call, *map(values.get, node.reads)), strict=True))

    def answer(self, test: Node, values: dict[str, Any]) -> bool:
        self.run(test, values)
        return bool(values.pop(RESULT))

    def _function(self, node: Node, *, is_direct: bool) -> FunctionType:
        trees = copy.deepcopy(node.trees)
        if not is_direct and isinstance(call := getattr(trees[-1], "value", None), ast.Call):
            call.func, call.args = ast.Name(CALL), [call.func, *call.args]
        body = "\n".join([*map(ast.unparse, trees), f"return [{', '.join(node.writes)}]"])
        source = f"def {self.name}({', '.join([CALL, *node.reads])}):\n{textwrap.indent(body, ' ')}"
        return function_from(source, self.scope, f"<{self.file}:{node.lines[0]}>")

    def _check(self, tree: ast.FunctionDef, code: CodeType) -> None:
        inside = [item for statement in tree.body for item in ast.walk(statement)]
        called = [item.func for item in inside if isinstance(item, ast.Call)]
        words = {getattr(item, "id", None) or getattr(item, "attr", "") for item in inside}
        local = [item for item in inside if isinstance(item, ast.FunctionDef)]
        arguments = {id(item) for call in inside if isinstance(call, ast.Call) for item in call.args}
        if (
            set(code.co_freevars) - {"__class__"}
            or any(isinstance(item, (*_REFUSED, *_REFUSED_STATEMENTS)) for item in inside)
            or any(isinstance(item, ast.GeneratorExp) and id(item) not in arguments for item in inside)
            or any(word.startswith("__") and (word == "__class__" or not word.endswith("__")) for word in words)
            or any(getattr(item, "id", None) in _LOOK_AT_FRAMES for item in called)
            or any(name.endswith("_") and name.startswith((RESULT, CALL, CLASS, PART)) for name in self.variables)
            # A local function is written anew wherever it is called, so nothing else may be done with it.
            or len(local) != len(self._local_functions)
            or any(item.decorator_list or not all(map(_is_constant, _defaults(item))) for item in local)
            or any(getattr(item, "id", None) in self._local_functions and item not in called for item in inside)
        ):
            raise _Unsplittable

    def _chain(self, statements: Sequence[ast.stmt], after: Node | None) -> Node | None:
        for statement in reversed(statements):
            match statement:
                case ast.FunctionDef() | ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                    continue
                case ast.If():
                    after = self._branch(statement, after)
                    continue
                case ast.Return(value):
                    statement, after = _assignment(RESULT, value or ast.Constant(None), statement), None
                case ast.AnnAssign(target, _, ast.expr() as value):
                    statement = ast.copy_location(ast.Assign([target], value), statement)
            if returns(statement):
                raise _Unsplittable
            if _only_frees(statement, needed_by(after)):
                continue  # a variable is dropped after its last use anyway
            for part in reversed(list(self._flattened(copy.deepcopy(statement)))):
                after = self._node(part, after)
        return after

    def _branch(self, statement: ast.If, after: Node | None) -> Node:
        start = len(self.nodes)
        branches = {True: self._chain(statement.body, after), False: self._chain(statement.orelse, after)}
        test = self._node(_assignment(RESULT, statement.test, statement.test), None)
        inner, node = self.nodes[start:], self._node(statement, after)
        node.test, node.branches, node.inner, node.lines = test, branches, inner, test.lines
        node.needed = frozenset(test.reads).union(*map(needed_by, branches.values()))
        return node

    def _node(self, statement: ast.stmt, after: Node | None) -> Node:
        trees = [statement]
        for tree in trees:
            called = map(self._local_functions.get, syntax.names(tree, ast.Load))
            trees += [function for function in dict.fromkeys(called) if function and function not in trees]
        writes = [name for name in dict.fromkeys(syntax.names(statement, ast.Store, ast.Del)) if name in self.variables]
        # What is set only on some paths through it keeps its value on the others.
        is_simple = isinstance(statement, ast.Assign) and not any(
            isinstance(item, ast.comprehension) for item in ast.walk(statement)
        )
        read = [*(name for tree in trees for name in syntax.names(tree, ast.Load)), *([] if is_simple else writes)]
        reads = [name for name in dict.fromkeys(read) if name in self.variables]
        value = getattr(statement, "value", None) if isinstance(statement, (ast.Assign, ast.Expr)) else None
        call = value if isinstance(value, ast.Call) and not syntax.is_clerical(value) else None
        first, last = (call, call.func) if call else (statement, statement)
        lines = range(first.lineno, max(getattr(last, "end_lineno", 0) or 0, first.lineno) + 1)
        needed = needed_by(after).difference(writes).union(reads)
        self.nodes.append(Node(trees[::-1], lines, reads, writes, after, needed, call))
        return self.nodes[-1]

    def _flattened(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        """The calls inside a simple statement come out, in the order in which Python makes them."""
        match statement:
            case ast.Expr(value) | ast.Assign([ast.Name() | ast.Tuple()], value):
                yield from self._flatten_operands(value)
            case ast.AugAssign(ast.Name(), _, value) | ast.Assign(_, value) if not syntax.is_clerical(value):
                statement.value = yield from self._named(value)
        yield statement

    def _flatten_operands(self, node: ast.expr) -> Iterator[ast.stmt]:
        places = _operands(node)
        for number, (holder, key) in enumerate(places):
            operand, is_overtaken = holder[key], any(_has_call(later[at]) for later, at in places[number + 1 :])
            if not syntax.is_clerical(operand):
                stands_alone = is_overtaken or isinstance(node, ast.Call) or isinstance(operand, ast.Call)
            else:
                is_object = isinstance(node, ast.Call) and operand is getattr(node.func, "value", None)
                stands_alone = is_overtaken and not (is_object or isinstance(operand, (ast.Name, ast.Constant)))
            if stands_alone:
                holder[key] = yield from self._named(operand)
            else:
                yield from self._flatten_operands(operand)

    def _named(self, node: ast.expr) -> Generator[ast.stmt, None, ast.expr]:
        """Yields the statements that compute it, and returns what stands for it afterwards."""
        yield from self._flatten_operands(node)
        name = f"{PART}{next(self._numbers)}_"
        self.variables.add(name)
        yield _assignment(name, node, node)
        return ast.copy_location(ast.Name(name, ast.Load()), node)


@functools.lru_cache(maxsize=256)
def _flow(function: FunctionType, code: CodeType) -> Flow | None:
    try:
        return Flow(function, tree) if (tree := definition(code)) else None
    except Exception:
        log.debug("%s cannot be taken apart", code.co_name, exc_info=True)
        return None


def flow_of(function: Any) -> Flow | None:
    """None for a function that cannot be taken apart, such as a closure or one without its source."""
    if type(function) is not FunctionType or set(function.__code__.co_freevars) - {"__class__"}:
        return None  # before the cache, which would keep all that it holds
    return _flow(function, function.__code__)


def _operands(node: ast.expr) -> list[tuple[Any, Any]]:
    """The table and the key of each operand, if it always computes them all. A method's object is one."""
    match node:
        case ast.Call(function, args, keywords):
            given = [
                (vars(item), "value") if isinstance(item, ast.Starred) else (args, at) for at, item in enumerate(args)
            ]
            given += [(vars(keyword), "value") for keyword in keywords]
            match function:
                case ast.Attribute(ast.Call(ast.Name("super"))):
                    return given
                case ast.Attribute():
                    return [(vars(function), "value"), *given]
            return [] if _has_call(function) else given
        case ast.BinOp():
            return [(vars(node), "left"), (vars(node), "right")]
        case ast.UnaryOp():
            return [(vars(node), "operand")]
        case ast.Attribute() | ast.Subscript():
            return [(vars(node), "value")]
        case ast.Tuple(items) | ast.List(items) if not any(isinstance(item, ast.Starred) for item in items):
            return [(items, index) for index in range(len(items))]
    return []


def _has_call(node: ast.expr) -> bool:
    return any(isinstance(item, ast.Call) and not syntax.is_clerical(item) for item in ast.walk(node))


def _only_frees(statement: ast.stmt, needed: frozenset[str]) -> bool:
    match statement:
        case ast.Assign(targets, ast.Constant(None)):
            return all(isinstance(target, ast.Name) and target.id not in needed for target in targets)
    return False


def returns(statement: ast.stmt) -> bool:
    return any(isinstance(item, ast.Return) for item in ast.walk(statement))


def _assignment(name: str, value: ast.expr, place: ast.AST) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), place))


def _defaults(function: ast.FunctionDef) -> list[ast.expr | None]:
    return [*function.args.defaults, *function.args.kw_defaults]


def _is_constant(node: ast.expr | None) -> bool:
    return node is None or isinstance(node, ast.Constant)
