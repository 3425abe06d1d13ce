"""Writes a trace's guards down as a `Binding`. Whatever it does not understand leaves the bucket without one.

Dynamo trusts that classes do not change while a process lives, so it has no guard on most methods. A binding outlives
the process, and so checks every piece of code that was traced, torch's and Python's apart.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, fx

from ...buckets.coverage import Shapes
from ...buckets.expressions import Expression
from ...util.digest import nested_code
from ..frame import Frame
from ..graph.effects import Overwrites
from ..graph.inspection import placeholders
from ..identity import PLAIN, Unnameable, find_module, module_name
from ..modules import is_blank
from ..versions import guard_parts
from .binding import VERSION, Binding
from .checklist import ROOTS, STEPS, TESTS, Checklist

# By Dynamo's name for a guard: the tests that imply it.
_TESTS = {
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "ID_MATCH"), ("is",)),
    **dict.fromkeys(("FUNCTION_MATCH", "CLOSURE_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"), ("is",)),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), ("type", "keys")),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"), ("contains",)),
    **{"TYPE_MATCH": ("type",), "NOT_NONE_MATCH": ("type",), "SEQUENCE_LENGTH": ("type", "length")},
    **{"EMPTY_NN_MODULE_HOOKS_DICT": ("length",), "HASATTR": ("has",), "NOT_PRESENT_IN_GENERIC_DICT": ("contains",)},
}
# The coverage, the key and `Binding` itself answer for these. No gradient is recorded.
_ELSEWHERE = {
    *("SHAPE_ENV", "DETERMINISTIC_ALGORITHMS", "GRAD_MODE", "DEFAULT_DEVICE", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
}


class _Fixed(Exception):
    """The value is a part of Dynamo or a setting of the trace, and so is fixed by the key."""


class Guards:
    """Made inside Dynamo's backend, which is the last moment at which a trace's guards can be read."""

    def __init__(self, graph: fx.GraphModule, conditions: list[Expression]) -> None:
        """`conditions` are what this trace assumed of the sizes. Edited code may assume more for the same graph."""
        self._conditions = conditions
        context = cast(Any, torch._guards.TracingContext.get())
        self._guards = list(map(guard_parts, context.guards_context.dynamo_guards))
        self._tracked = [tracked.source for tracked in context.fake_mode.shape_env.tracked_fakes]
        self._code: list[CodeType] | None = list(context.traced_code) if hasattr(context, "traced_code") else None
        arguments = [node.meta["grapharg"] for node in placeholders(graph)]
        self._inputs = [argument.source for argument in arguments]

    def binding(
        self, frame: Frame, shapes: Shapes, entry: Any, result: Any, overwrites: Overwrites, numbers: Sequence[float]
    ) -> Binding:
        """`entry` is the function that was traced, and `result` the form of its result. Raises Unnameable."""
        if self._code is None or None in self._inputs:
            raise Unnameable("an input or the traced code is not known")
        writer = _Writer(frame, entry.__globals__)
        symbolic = {_text(source) for source in self._tracked if _is_argument(source, frame, shapes)}
        for kind, source, options in self._guards:
            with contextlib.suppress(_Fixed):
                if kind == "TENSOR_MATCH":
                    writer.check(writer.slot(source), "argument" if _text(source) in symbolic else "tensor")
                elif kind == "DUPLICATE_INPUT":
                    writer.same.add((writer.slot(source), writer.slot(options["source_b"])))
                elif kind not in _ELSEWHERE and not writer.is_stand_ins_hooks(source):
                    writer.guard(kind, writer.slot(source), options.get("attr", options.get("key")))
        for source in self._tracked:
            if _text(source) not in symbolic:  # no condition of the coverage can name it
                slot = writer.slot(source)
                writer.check(slot, "tensor" if isinstance(writer.values[slot], Tensor) else "is")
        inputs = [writer.slot(source) for source in self._inputs]
        traced = [code for code in self._code if code.co_code != entry.__code__.co_code]
        writer.check_code(traced)
        writer.check_absences(traced)
        tensors = {id(writer.values[slot]) for slot, kind, _ in writer.checks if kind in ("argument", "tensor")}
        return Binding(
            {
                "version": VERSION,
                "conditions": self._conditions,
                "steps": list(writer.steps),
                "checks": [[*check, expected] for check, expected in writer.checks.items()],
                "same": sorted(writer.same),
                "distinct tensors": len(tensors),
                "inputs": inputs,
                "result": result,
                "overwritten": list(overwrites.inputs.items()),
                "returned": list(overwrites.returned.items()),
                "numbers": list(numbers),
            }
        )

    def checklist(self, frame: Frame, entry: Any) -> Checklist:
        """What Dynamo trusts not to change, as far as it can be named. It completes a trace that has no binding."""
        writer = _Writer(frame, entry.__globals__)
        for kind, source, options in self._guards:
            with contextlib.suppress(Exception):
                if kind in _TESTS and not writer.is_stand_ins_hooks(source):
                    writer.guard(kind, writer.slot(source), options.get("attr", options.get("key")))
        for check in (writer.check_code, writer.check_absences):
            with contextlib.suppress(Exception):
                check(self._code or [])
        return Checklist(list(writer.steps), [[*check, expected] for check, expected in writer.checks.items()])


def result_form(result: Any, outputs: Sequence[Any], frame: Frame) -> Any:
    """How the block's result is made of the graph's outputs. Raises Unnameable."""
    if type(result) in (tuple, list):
        return [type(result).__name__, [result_form(item, outputs, frame) for item in result]]
    if dataclasses.is_dataclass(result) and hasattr(result, "__dict__"):
        place = [module_name(type(result).__module__), type(result).__qualname__]
        if getattr(find_module(place[0]), place[1], None) is type(result):
            return [
                "object",
                [*place, {name: result_form(item, outputs, frame) for name, item in vars(result).items()}],
            ]
    found: list[Any] = [["output", index] for index, output in enumerate(outputs) if output is result]
    found += [["argument", name] for name, tensor in frame.tensors.items() if tensor is result]
    if result is not None and len(found) != 1:
        raise Unnameable(f"the result holds a {type(result).__name__}")
    return found[0] if found else ["none", None]


def _is_fixed_by_key(file: Path) -> bool:
    """Torch's code, and Python's own, which in an embedded Python names files without a folder."""
    library = Path(contextlib.contextmanager.__code__.co_filename).parent
    is_pythons = file.parent == library and file.stem in sys.stdlib_module_names
    return is_pythons or Path(torch.__file__).parent in file.parents


def _is_argument(source: Any, frame: Frame, shapes: Shapes) -> bool:
    name = frame.name_of(source)
    return name in shapes.tensors or name in shapes.sizes


def _text(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


class _Writer:
    def __init__(self, frame: Frame, scope: dict[str, Any]) -> None:
        self._scope = scope
        self.values: list[Any] = [frame.block, frame.args, frame.kwargs]  # by slot
        self.steps: dict[tuple[int, str, Any], int] = {}
        self.checks: dict[tuple[int, str, Any], Any] = {}
        self.same: set[tuple[int, int]] = set()

    def slot(self, source: Any) -> int:
        return self._read(ast.parse(_text(source), mode="eval").body)

    def is_stand_ins_hooks(self, source: Any) -> bool:
        """They are empty by construction, and would be a third of all checks."""
        name = getattr(source, "member", "")
        return "_hooks" in name and is_blank(getattr(self.values[self.slot(source.base)], name))

    def guard(self, kind: str, slot: int, argument: Any) -> None:
        if kind not in _TESTS or not isinstance(argument, (str, int, type(None))):
            raise Unnameable(f"the guard {kind}")
        if kind == "NOT_PRESENT_IN_GENERIC_DICT":
            slot = self._step(slot, "attribute", "__dict__")
        for test in _TESTS[kind]:
            self.check(slot, test, argument if test in ("contains", "has") else None)
        value = self.values[slot]
        # Dynamo takes the items of a constant tuple for given, which they are only within a process.
        if type(value) is tuple and all(type(item) in PLAIN for item in value) and not self._is_of_call(slot):
            self.check(slot, "is")

    def check(self, slot: int, kind: str, argument: Any = None) -> None:
        self.checks[slot, kind, argument] = TESTS[kind](self.values[slot], argument)
        if kind == "is" and type(self.values[slot]) is FunctionType:  # a function's code can be swapped
            self.check(self._step(slot, "attribute", "__code__"), "is")

    def check_code(self, traced: list[CodeType]) -> None:
        classes = {
            self.values[slot] if kind == "is" else type(self.values[slot]): (slot, kind)
            for slot, kind, _ in self.checks
            if kind == "type" or (kind == "is" and isinstance(self.values[slot], type))
        }
        for cls, (slot, kind) in classes.items():
            for last, base in enumerate(cls.__mro__):
                for name in (name for name, member in vars(base).items() if _code_of(member) in traced):
                    order = self._step(slot if kind == "is" else self._step(slot, "type"), "attribute", "__mro__")
                    for index in range(last + 1):  # those before it could come to hide it
                        members = self._step(self._step(order, "item", index), "attribute", "__dict__")
                        self.check(self._step(members, "entry", name), "is")
        covered = {_code_of(self.values[slot]) for slot, kind, _ in self.checks if kind == "is"}
        covered = {inner for code in covered if code for inner in nested_code(code)}
        for code in traced:
            if code not in covered and not _is_fixed_by_key(Path(code.co_filename)):
                raise Unnameable(f"nothing leads to the code of {code.co_name}")

    def check_absences(self, traced: list[CodeType]) -> None:
        """Dynamo has no guard for what `hasattr` or `getattr` did not find on a Python module."""
        modules = [(step[2], slot) for step, slot in self.steps.items() if type(self.values[slot]) is ModuleType]
        for code in (code for code in traced if {"hasattr", "getattr"} & set(code.co_names)):
            names = [name for name in code.co_consts if isinstance(name, str) and name.isidentifier()]
            for slot in (slot for alias, slot in modules if alias in code.co_names):
                for name in (name for name in names if name not in vars(self.values[slot])):
                    self.check(self._step(slot, "attribute", "__dict__"), "contains", name)

    def _is_of_call(self, slot: int) -> bool:
        return slot in (1, 2) or (slot > 2 and self._is_of_call(list(self.steps)[slot - len(ROOTS)][0]))

    def _step(self, slot: int, kind: str, argument: Any = None) -> int:
        if (slot, kind, argument) not in self.steps:
            self.values.append(STEPS[kind](self.values[slot], argument))
            self.steps[slot, kind, argument] = len(self.values) - 1
        return self.steps[slot, kind, argument]

    def _read(self, node: ast.expr) -> int:
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(name)) if name in ROOTS:
                return ROOTS.index(name)
            case ast.Subscript(ast.Name("G"), ast.Constant(str(name))):
                return self._global(self._scope[name])
            case ast.Subscript(base, ast.Constant(key)) if isinstance(key, (str, int)):
                return self._step(self._read(base), "item", key)
            case ast.Subscript(base, ast.UnaryOp(ast.USub(), ast.Constant(int(index)))):
                return self._step(self._read(base), "item", -index)
            case ast.Subscript(base, index):  # a key that is no literal, such as a member of an enum
                self.check(self._read(index), "is")
                place = list(self.values[self._read(base)]).index(self.values[self._read(index)])
                self.same.add((self._read(index), self._step(self._step(self._read(base), "keys"), "item", place)))
                return self._step(self._step(self._read(base), "values"), "item", place)
            case ast.Attribute(base, name) | ast.Call(ast.Name("getattr"), [base, ast.Constant(name)]):
                return self._step(self._read(base), "attribute", name)
            case ast.Call(ast.Attribute(base, "size" | "stride" | "storage_offset" as name), []):
                return self._step(self._read(base), "call", name)
            case ast.Call(ast.Name("type"), [base]):
                return self._step(self._read(base), "type")
            case ast.Call(ast.Name("dict"), [ast.Attribute(_, "__dict__") as base]):
                return self._read(base)
            case ast.Call(ast.Name("list"), [ast.Call(ast.Attribute(ast.Name("dict"), "keys"), [base])]):
                return self._step(self._read(base), "keys")
            case ast.Call(ast.Name("__import__"), [ast.Constant(str(name))]):
                return self._step(0, "module", name.partition(".")[0])
        raise Unnameable(f"the source {ast.unparse(node)}")

    def _global(self, value: Any) -> int:
        if value is vars(builtins):
            return self._step(self._global(builtins), "attribute", "__dict__")
        if isinstance(value, ModuleType) and not value.__name__.startswith("torch._dynamo"):
            slot = self._step(0, "module", module_name(value.__name__))
            if self.values[slot] is value:
                return slot
        elif isinstance(value, type):
            return self._step(self._step(0, "module", module_name(value.__module__)), "attribute", value.__qualname__)
        elif isinstance(value, (bool, tuple, ModuleType)):
            raise _Fixed
        raise Unnameable(f"a global {type(value).__name__}")


def _code_of(member: Any) -> CodeType | None:
    if isinstance(member, (staticmethod, classmethod, property)) or type(member) is MethodType:
        member = member.fget if isinstance(member, property) else member.__func__
    if type(member) is FunctionType:
        member = member.__code__
    return member if isinstance(member, CodeType) else None
