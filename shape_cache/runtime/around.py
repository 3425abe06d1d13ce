"""Runs a block that is no graph as a whole: its pieces and its sound parts compiled, and the rest live."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..blocks.architecture import structure_hash
from ..blocks.discovery import RegionPlan, has_several_layers
from ..blocks.interception import routed
from ..blocks.patches import is_closure
from ..blocks.wrappers import Route
from ..compiler.graph.inspection import short_file
from ..compiler.identity import module_name
from ..compiler.modules import child_table, children, is_class_method, is_compiled
from ..errors import Obstacles, Obstructed
from ..pieces import syntax
from ..pieces.cutting import foreign_attributes, script_for
from ..pieces.flow import RESULT, Node, needed_by
from ..pieces.piece import Piece, View
from ..pieces.script import Leg, Script
from ..util.digest import digest
from .run import Run

log = logging.getLogger("shape_cache")

Values = dict[str, Any]  # a function's variables


class Position(NamedTuple):
    node: Node | None
    values: Values


class Around:
    """For one block and one kind of call, until the sampling pass ends."""

    def __init__(self, run: Run, block: nn.Module, cause: Obstructed, dispatch: Callable[..., Any]) -> None:
        self._run, self._block, self._dispatch = run, block, dispatch
        self.reason, self._layers = str(cause), run.model.host.layers
        self._refused: set[Piece] = set()
        self._learn(cause.obstacles)

    def __call__(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if is_class_method(self._block, "forward", forward) and "" not in self._obstacles.swapped:
            return self._call(forward, *args, **kwargs)
        with routed(self._routes([self._block])):
            return forward(*args, **kwargs)

    def _learn(self, obstacles: Obstacles) -> None:
        self._obstacles, self._foreign = obstacles, foreign_attributes(self._block, obstacles, self._layers)
        self._scripts: dict[Hashable, Script | None] = {}
        self._views: dict[Piece, tuple[View, RegionPlan]] = {}
        self._known_routes: dict[nn.Module, dict[nn.Module, Route]] = {}
        self._mentioned: dict[Node, set[str]] = {}

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A live call. One of the host's functions that gets the block is taken apart as `forward` is."""
        plain, given = _unbound(function, args)
        place = next((index for index, value in enumerate(given) if value is self._block), None)
        if place is not None and not self._is_replacement(function) and (script := self._script(plain, place, ())):
            values = script.flow.at_start(plain, given, kwargs)
            codes = [name for name, value in values.items() if _is_code(value) and value is not self._block]
            return self._walk(functools.partial(self._script, plain, place, (*codes,)), script.flow.first, values)
        owners = (value.__self__ if type(value) is MethodType else value for value in (*given, *kwargs.values()))
        with routed(self._routes([function, *owners])):
            return function(*args, **kwargs)

    def _is_replacement(self, function: Any) -> bool:
        is_bound = type(function) is MethodType and function.__self__ is self._block
        members = (member for base in type(self._block).__mro__ for member in vars(base).values())
        return is_bound and not any(member is function.__func__ for member in members)

    def _script(self, function: Any, place: int, variables: tuple[str, ...]) -> Script | None:
        if type(function) is not FunctionType or is_closure(function):
            return None
        key = function, place, variables
        if key not in self._scripts:
            facts = self._block, self._foreign, (*variables, *self._obstacles.arguments), self._obstacles, self._layers
            self._scripts[key] = script_for(function, place, *facts)
        return self._scripts[key]

    def _walk(self, current_script: Callable[[], Script | None], node: Node | None, values: Values) -> Any:
        while node:
            script = current_script()  # a piece may have shown more obstacles
            assert script
            if node in script.live:
                self._run_live(script, node, values)
                node = node.next
            else:
                node, values = self._advance(script, node, values)
            _drop_unneeded(values, node)
        return values[RESULT]

    def _run_live(self, script: Script, node: Node, values: Values) -> None:
        if node.call and len(node.trees) == 1:
            return script.flow.run(node, values, self._call)
        if node not in self._mentioned:
            names = syntax.attributes_of(script.cuts.owner, node.trees)
            self._mentioned[node] = set(child_table(self._block)) if names is None else names
        parts = [*map(child_table(self._block).get, self._mentioned[node]), *map(values.get, node.reads)]
        with routed(self._routes(part for part in parts if part is not self._block)):
            script.flow.run(node, values)

    def _advance(self, script: Script, start: Node, values: Values) -> Position:
        """Up to the next live statement, or less far."""
        flow, ahead, view = script.flow, values.copy(), None
        try:
            leg = script.leg(start)
            while True:
                for node in leg.ahead:
                    flow.run(node, ahead)
                if not (leg.is_question and leg.stop and leg.stop.test):
                    break
                if any(map(_is_flag, map(ahead.get, leg.stop.test.reads))):  # which the piece might overwrite
                    raise LookupError
                leg = script.answered(leg, flow.answer(leg.stop.test, ahead))
            piece = leg.piece and _with_batch_read(leg.piece, flow.batches, ahead)
            if piece and piece not in self._refused:
                view, plan = self._views.get(piece) or self._view(piece)
        except Exception:  # in their own order, the statements may give it what it lacks
            log.debug("Statements could not be made into a piece", exc_info=True)
            leg, piece = Leg([], start.next, []), None
        inputs = [*map(ahead.get, piece.inputs)] if piece else []

        def in_order() -> Position:
            ahead.clear()
            inputs.clear()  # or they would outlive their last use
            return _in_order(script, start, leg.stop, values)

        if piece is None or view is None or any(map(_is_code, inputs)):
            return in_order()
        block = view.current()
        try:
            results = self._dispatch(self._run, plan, block, block.forward, inputs, {}, eager=in_order)
        except Obstructed as cause:
            found = cause.obstacles
            self._refused.add(piece)
            self._learn(self._obstacles | replace(found, places=frozenset(map(piece.original, found.places))))
            return Position(start, values)
        if isinstance(results, Position):
            return results
        values.clear()
        ahead.update(zip(piece.outputs, results, strict=True))
        for node in leg.after:
            flow.run(node, ahead)
        return Position(leg.stop, ahead)

    def _view(self, piece: Piece) -> tuple[View, RegionPlan]:
        view, cls = View(piece, self._block, self._foreign), type(self._block).__name__
        id = digest([piece.source, module_name(piece.home), structure_hash(view.current(), self._layers)])
        self._views[piece] = view, RegionPlan(id, f"{cls} from line {piece.origins[0].line}", cls, ())
        return self._views[piece]

    def _routes(self, values: Iterable[Any]) -> dict[nn.Module, Route]:
        """For the sound parts of the block that live code may call, given these values."""
        routes: dict[nn.Module, Route] = {}
        for module in (value for value in values if isinstance(value, nn.Module)):
            if module not in self._known_routes:
                paths = (path for path, part in self._block.named_modules() if part is module)
                self._known_routes[module] = dict(self._inside(module, next(paths, None)))
            routes |= self._known_routes[module]
        return routes

    def _inside(self, part: nn.Module, path: str | None) -> Iterator[tuple[nn.Module, Route]]:
        if path is None or is_compiled(part) or not has_several_layers(part, self._layers):
            return
        if path and not isinstance(part, (nn.ModuleList, nn.ModuleDict)):
            name = type(part).__name__
            plan = RegionPlan(structure_hash(part, self._layers), name, name, ())
            yield part, functools.partial(self._dispatch, self._run, plan, objection=self._objection(part, path))
            return
        for name, child in children(part):
            yield from self._inside(child, f"{path}.{name}".lstrip("."))

    def _objection(self, part: nn.Module, path: str) -> Obstructed | None:
        """What is known to obstruct a part, and would not be found by a look at it."""
        inside = (f"{other}.".removeprefix(f"{path}.") for other in self._obstacles.swapped if _is_within(other, path))
        swapped, places = frozenset(other.rstrip(".") for other in inside), self._obstacles.places
        code = getattr(type(part).forward, "__code__", None)
        lines = {(short_file(code.co_filename), line) for _, _, line in code.co_lines()} if code else set()
        if swapped or any(place[:2] in lines for place in places):
            return Obstructed(self.reason, Obstacles(swapped=swapped, places=places))
        return None


def _with_batch_read(piece: Piece, batches: set[str | None], values: Values) -> Piece:
    for batch in (name for name in piece.inputs if name in batches and type(values.get(name)) is int):
        tensor = next((name for name in piece.inputs if isinstance(values.get(name), Tensor)), None)
        if tensor and values[tensor].shape[:1] == (values[batch],):
            piece = piece.with_batch_of(tensor, batch)
    return piece


def _in_order(script: Script, node: Node | None, stop: Node | None, values: Values) -> Position:
    """One statement at least."""
    while node:
        if node.test:
            node = node.branches[script.flow.answer(node.test, values)]
        else:
            script.flow.run(node, values)
            node = node.next
        _drop_unneeded(values, node)
        if node is stop or node in script.live:
            break
    return Position(node, values)


def _drop_unneeded(values: Values, node: Node | None) -> None:
    for name in values.keys() - needed_by(node):
        del values[name]


def _unbound(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    if type(function) is MethodType:
        return function.__func__, (function.__self__, *args)
    is_object = not isinstance(function, (nn.Module, type)) and type(type(function).__call__) is FunctionType
    return (type(function).__call__, (function, *args)) if is_object else (function, args)


def _is_code(value: Any) -> bool:
    return isinstance(value, nn.Module) or is_closure(value)


def _is_flag(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")
