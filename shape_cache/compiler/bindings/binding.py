"""What lets a bucket serve a call with no trace: Dynamo's guards as data, and the way into and out of its graph.

Its conditions and its bucket's coverage stand in for the guards on sizes. One that turns a call away proves nothing: a
trace may still find the same graph, and then gives the bucket one more binding.
"""

from __future__ import annotations

import contextlib
import json
import operator
import re
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch

from ...buckets.expressions import holds, sizes_in
from ...store import Blobs
from ..frame import REJECTED, Frame, Runner
from ..graph.effects import Overwrites
from ..graph.inspection import readable
from ..identity import find_module
from .checklist import ROOTS, STEPS, TESTS, Checklist, picker

VERSION = 1  # another is ignored, and the bucket is restored by a trace
KEPT = 16  # in a bucket's file, the latest
_NAME = re.compile(r"binding(?:-(\d{1,9}))?\.json")


class Binding:
    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self._list = Checklist(data["steps"], data["checks"])
        tensors = {slot for slot, kind, _, _ in data["checks"] if kind in ("argument", "tensor")}
        self._tensors, self._inputs, self._these, self._those = (
            picker([self._list.places[slot] for slot in slots])
            for slots in (tensors, data["inputs"], *([pair[side] for pair in data["same"]] for side in (0, 1)))
        )
        self.overwrites = Overwrites(dict(data["overwritten"]), dict(data["returned"]))
        self.numbers: tuple[float, ...] = tuple(data.get("numbers", ()))
        slots = (slot for slot, step in enumerate(data["steps"], len(ROOTS)) if step[1] == "module")
        self._modules = picker([self._list.places[slot] for slot in slots])

    @classmethod
    def all_in(cls, blobs: Blobs) -> list[Binding]:
        """A stored bucket's, the latest first."""
        found = (json.loads(blobs[name]) for _, name in _numbered(blobs))
        return [cls(data) for data in found if data.get("version") == VERSION]

    def added_to(self, blobs: Blobs) -> Blobs:
        """A bucket's blobs with this as their latest binding."""
        blob, others = json.dumps(self.data).encode(), _numbered(blobs)
        if blob in blobs.values():
            return blobs
        dropped = {name for _, name in others[KEPT - 1 :]}
        kept = {name: other for name, other in blobs.items() if name not in dropped}
        return kept | {f"binding-{others[0][0] + 1}.json" if others else "binding.json": blob}

    def accepts(self, frame: Frame) -> bool:
        return self._checked(frame) is not None

    def run(self, frame: Frame, program: Runner) -> Any:
        """The block's result, or REJECTED, in which case nothing has run."""
        values = self._checked(frame)
        if values is None:
            return REJECTED
        inputs = list(self._inputs(values))
        with torch.no_grad():
            return _result(self.data["result"], self.overwrites.apply(inputs, program(inputs)), frame)

    def objections(self, frame: Frame) -> list[str]:
        """The dotted names of all that turns this frame away. Those in the block start with that word."""
        names = list(ROOTS)
        for slot, kind, argument in self.data["steps"]:
            names.append(f"{names[slot]}.{argument}" if kind in ("attribute", "item") else "")
        values = self._values(frame)
        apart = [slot for pair in self.data["same"] if values.get(pair[0]) is not values.get(pair[1]) for slot in pair]
        found = [f"{names[slot]}.{name}" if name else names[slot] for slot, name in self._failing(values)]
        return [*map(readable, (*found, *(names[slot] for slot in apart)))]

    def has_other_code(self, frame: Frame) -> bool:
        """Whether a class or a Python module turns this frame away, as after an update."""
        is_code = [False] * len(ROOTS)
        for slot, kind, argument in self.data["steps"]:
            is_code.append(is_code[slot] or kind in ("module", "type") or argument == "__globals__")
        failing = [slot for slot, _ in self._failing(self._values(frame))]
        # What is read from an object of another class differs too.
        classes = {slot for slot, kind, _, _ in self.data["checks"] if kind == "type" and not is_code[slot]}
        return any(is_code[slot] for slot in failing) and classes.isdisjoint(failing)

    def _values(self, frame: Frame) -> dict[int, Any]:
        """By slot, those that can be read."""
        values = dict(enumerate((frame.block, frame.args, frame.kwargs)))
        for number, (slot, kind, argument) in enumerate(self.data["steps"], len(ROOTS)):
            with contextlib.suppress(Exception):
                values[number] = STEPS[kind](values[slot], argument)
        return values

    def _failing(self, values: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        """Each slot, with the name that it has gained or lost if that is what fails."""
        for slot, kind, argument, expected in self.data["checks"]:
            with contextlib.suppress(Exception):
                if TESTS[kind](values[slot], argument) == expected:
                    continue
            yield slot, argument

    def _reads_its_modules(self, values: list[Any]) -> bool:
        """A model that was loaded before its pack was imported anew still has the old module's globals."""
        scopes = {module.__name__: vars(module) for module in self._modules(values)}
        found = (getattr(value, "__globals__", {}) for value in values if type(value) in (FunctionType, MethodType))
        return all(scopes.get(scope.get("__name__"), scope) is scope for scope in found)

    def _checked(self, frame: Frame) -> list[Any] | None:
        if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
            return None  # such a mode changes what every operation means
        for condition in self.data.get("conditions", ()):
            if not (frame.sizes.keys() >= set(sizes_in(condition)) and holds(condition, frame.sizes)):
                return None
        values = self._list.read([frame.block, frame.args, frame.kwargs])
        if values is None or len(set(map(id, self._tensors(values)))) != self.data["distinct tensors"]:
            return None
        if not self._reads_its_modules(values):
            return None
        return values if all(map(operator.is_, self._these(values), self._those(values))) else None


def _numbered(blobs: Blobs) -> list[tuple[int, str]]:
    return sorted(((int(found[1] or 0), name) for name in blobs if (found := _NAME.fullmatch(name))), reverse=True)


def assembled(module: str, name: str, fields: dict[str, Any]) -> Any:
    """A dataclass, whose constructor has run in the trace."""
    made = object.__new__(getattr(find_module(module), name))
    vars(made).update(fields)
    return made


def _result(form: Any, outputs: Sequence[Any], frame: Frame) -> Any:
    kind, content = form
    if kind in ("tuple", "list"):
        items = [_result(item, outputs, frame) for item in content]
        return tuple(items) if kind == "tuple" else items
    if kind == "object":
        module, name, fields = content
        return assembled(module, name, {field: _result(item, outputs, frame) for field, item in fields.items()})
    return None if kind == "none" else outputs[content] if kind == "output" else frame.tensors[content]
