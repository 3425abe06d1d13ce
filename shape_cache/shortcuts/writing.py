"""Puts a shortcut together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from ..blocks.architecture import parts
from ..blocks.call import Call
from ..blocks.stock import Place
from ..compiler.bindings.binding import Binding, assembled
from ..compiler.identity import Unnameable
from ..compiler.loading import load
from ..compiler.modules import GLOBAL_HOOKS, is_class_method
from ..compiler.opaque import ATTENTION, Site, written
from ..compiler.watch import MODE_STACKS, CodeWatch
from .arguments import ArgumentLines
from .checks import Checks
from .code import CALL, CODE, PARTS, Code, attribute


@dataclass(frozen=True, eq=False)
class Shortcut:
    # From the block's `_modules`: None, or what `enter` needs of its parts, and the layer of each site. This answer
    # stays true while a `Watch` holds.
    inspect: Callable[[dict[str, Any]], tuple[Sequence[Any], Sequence[Any]] | None]
    # From the block, its forward, args and kwargs, and those parts: None, or the call's sizes and plain values, the
    # graph's inputs, the host's options, and the caller's tensors.
    enter: Callable[..., tuple[Hashable, list[Any], Any, Sequence[Tensor]] | None]
    leave: Callable[[Sequence[Any], Sequence[Tensor]], Any]  # from the program's outputs and the caller's tensors


def write_shortcut(call: Call, binding: Binding, sites: Sequence[Site]) -> Shortcut:
    """For a call that `binding` accepts. Raises Unnameable."""
    if not is_class_method(call.block, "forward", call.forward):
        raise Unnameable("a forward on an instance")
    code = Code()
    for obstacle in (*(f"{code.constant(mode)}()" for mode in MODE_STACKS), *map(code.constant, GLOBAL_HOOKS)):
        code.require(f"not {obstacle}")
    code.require_type("block", type(call.block))
    code.require("block.__dict__['_modules'] is modules")
    code.require_type("forward", MethodType)
    code.require(f"forward.__self__ is block and forward.__func__ is {code.constant(type(call.block))}.forward")
    arguments = ArgumentLines(code, call, binding.overwrites.inputs.values())
    if call.options is not None:
        state = call.host.options.state
        code.require(f"{code.constant(state)}({arguments.options}) == {code.constant(state(call.options))}")
    checks = Checks(code, call, binding, arguments)
    layers = _check_parts(code, call, {site.target for site in sites})
    owners = written("None" if site.kind == ATTENTION else layers[site.target] for site in sites)
    inputs = f"[{', '.join(map(checks.expression, binding.data['inputs']))}]"
    about = {place: [line for line, its in code.lines.items() if its == place] for place in (CODE, PARTS, CALL)}
    each = ["if not has_same_code(): return None", *about[CALL]]
    each.append(f"return {written(arguments.key)}, {inputs}, {arguments.options}, {written(arguments.given.values())}")
    kept = written(sorted({"modules", *code.kept_variables(" ".join(each))}))
    lines = [
        *_function("check_code()", [*about[CODE], "return True"]),
        *_function("inspect(modules)", [*about[PARTS], f"return {kept}, {owners}"]),
        *_function("enter(block, forward, args, kwargs, kept)", [f"{kept} = kept", *each]),
        "def leave(outputs, given):",
        *(f"    {line}" for line in _leaving(code, binding, list(arguments.given))),
    ]
    module = load("shape_cache_shortcut", "\n".join(lines), code.constants)
    vars(module)["has_same_code"] = CodeWatch(module.check_code, code.owners.values()).__call__
    return Shortcut(module.inspect, module.enter, module.leave)


def _function(heading: str, lines: list[str]) -> list[str]:
    """After an exception, something that the trace read is gone, or of another kind."""
    return [f"def {heading}:", "    try:", *(f"        {line}" for line in lines), "    except Exception: return None"]


def _check_parts(code: Code, call: Call, called: set[str]) -> dict[str, str]:
    """What the host has looked at besides the binding. Gives the variables of the parts that are needed, by path."""
    host, found = call.host, {}
    code.is_watched = True
    for dotted, part in parts(call.block, host.layers):
        path, state = dotted[1:], host.layers.state_of(part)
        if not (state or path in called):
            continue
        owner, table = "block", "modules"
        for name in filter(None, path.split(".")):
            table = table if owner == "block" else code.let(f"{code.let(f'{owner}.__dict__')}['_modules']")
            owner = code.let(f"{table}[{name!r}]")
        found[path] = owner
        code.require_type(owner, type(part))
        if state:
            code.require(f"{code.constant(state)}({owner}) == {code.constant(state(part))}")
        _check_code(code, host.layers.code_of(part) if host.layers.manages(part) else [])
    _check_code(code, host.options.code_of_calls())
    return found


def _check_code(code: Code, places: list[Place]) -> None:
    for owner, name in places:
        value = getattr(owner, name)
        if code.require_same(attribute(code.constant(owner), name), value) and type(value) is FunctionType:
            code.require_same(f"{code.constant(value)}.__code__", value.__code__)


def _leaving(code: Code, binding: Binding, given: list[str]) -> list[str]:
    overwrites, lines = binding.overwrites, []
    for place, name in enumerate(overwrites.inputs.values(), -len(overwrites.inputs)):
        lines += [f"{code.constant(_store)}(given[{given.index(name)}], outputs[{place}])"]

    def result(form: Any) -> str:
        kind, content = form
        if kind in ("tuple", "list"):
            return written(map(result, content)) if kind == "tuple" else f"[{', '.join(map(result, content))}]"
        if kind == "object":
            fields = ", ".join(f"{name!r}: {result(item)}" for name, item in content[2].items())
            return f"{code.constant(assembled)}({content[0]!r}, {content[1]!r}, {{{fields}}})"
        if kind == "output" and content not in overwrites.returned:
            return f"outputs[{int(content)}]"
        if kind == "none":
            return "None"
        return f"given[{given.index(overwrites.inputs[overwrites.returned[content]] if kind == 'output' else content)}]"

    return [*lines, f"return {result(binding.data['result'])}"]


def _store(argument: Tensor, value: Tensor) -> None:
    if value is not argument:
        argument.copy_(value)
    elif not argument.is_inference():
        torch.autograd.graph.increment_version(argument)
