"""Puts a shortcut together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..binding import Binding
from ..identity import Unnameable
from ..loading import load
from ..modules import GLOBAL_HOOKS, children, is_class_method
from ..opaque import ATTENTION, Site
from .arguments import Arguments
from .checks import Checks
from .code import Code, attribute

if TYPE_CHECKING:
    from ...call import Call

# Its `check()` tells whether grad mode, autocast, precision, threads and so on are still as when it was made.
TorchState: Callable[[], Any] = torch._C._dynamo.guards.GlobalStateGuard


@dataclass(frozen=True, eq=False)
class Shortcut:
    # From a block, its forward, args and kwargs: None, or the call's sizes and plain values, the graph's inputs, the
    # owners of its operations, and the caller's tensors.
    enter: Callable[..., tuple[Hashable, list[Any], Sequence[Any], Sequence[Tensor]] | None]
    leave: Callable[[Sequence[Any], Sequence[Tensor]], Any]  # from the program's outputs and the caller's tensors
    source: str


def write_shortcut(call: Call, binding: Binding, sites: Sequence[Site], visit: Callable[..., Any]) -> Shortcut:
    """For a call that `binding` accepts. `visit` makes the owner of attention. Raises Unnameable."""
    if not is_class_method(call.block, "forward", call.forward):
        raise Unnameable("a forward on an instance")
    code = Code()
    modes = (torch._C._len_torch_function_stack, torch._C._len_torch_dispatch_stack)
    for obstacle in (*(f"{code.constant(mode)}()" for mode in modes), *map(code.constant, GLOBAL_HOOKS)):
        code.require(f"not {obstacle}")
    code.require_type("block", type(call.block))
    code.require_type("forward", MethodType)
    code.require(f"forward.__self__ is block and forward.__func__ is {code.constant(type(call.block))}.forward")
    arguments = Arguments(code, call, binding.overwrites.inputs.values())
    if call.options is not None:
        state = call.host.options_state
        code.require(f"{code.constant(state)}({arguments.options}) == {code.constant(state(call.options))}")
    checks = Checks(code, call, binding, arguments)
    parts = _check_parts(code, call, {site.target for site in sites})
    owners = [
        code.let(f"{code.constant(visit)}(block, {arguments.options}, args, kwargs)")
        if site.kind == ATTENTION
        else parts[site.target]
        for site in sites
    ]
    inputs = f"[{', '.join(map(checks.expression, binding.data['inputs']))}]"
    lines = [
        "def enter(block, forward, args, kwargs):",
        "    try:",
        *(f"        {line}" for line in code.lines),
        f"        return {_tuple(arguments.key)}, {inputs}, {_tuple(owners)}, {_tuple(arguments.given.values())}",
        "    except Exception:",  # something that the trace read is gone, or of another kind
        "        return None",
        "def leave(outputs, given):",
        *(f"    {line}" for line in _leaving(code, binding, list(arguments.given))),
    ]
    module = load("shape_cache_shortcut", source := "\n".join(lines), code.constants)
    return Shortcut(module.enter, module.leave, source)


def _check_parts(code: Code, call: Call, called: set[str]) -> dict[str, str]:
    """What the host has looked at besides the binding. Gives the variables of the parts that are needed, by path."""
    host, found = call.host, {}

    def variable(path: str) -> str:
        owner = "block"
        for name in filter(None, path.split(".")):
            for step in ("{}.__dict__", "{}['_modules']", "{}[{!r}]"):
                owner = code.let(step.format(owner, name))
        return owner

    pending: list[tuple[str, nn.Module]] = [("", call.block)]
    for path, part in pending:
        is_managed, state = host.manages(part), host.state_of(part)
        if not is_managed:
            pending += [(f"{path}.{name}".lstrip("."), child) for name, child in children(part)]
        if state or path in called:
            found[path] = variable(path)
            code.require_type(found[path], type(part))
        if state:
            code.require(f"{code.constant(state)}({found[path]}) == {code.constant(state(part))}")
        for owner, name in host.code_of(part) if is_managed and path in found else ():
            value = getattr(owner, name)
            if code.require_same(attribute(code.constant(owner), name), value) and type(value) is FunctionType:
                code.require_same(f"{code.constant(value)}.__code__", value.__code__)
    return found


def _leaving(code: Code, binding: Binding, given: list[str]) -> list[str]:
    overwrites, lines = binding.overwrites, []
    for place, name in enumerate(overwrites.inputs.values(), -len(overwrites.inputs)):
        lines += [f"{code.constant(_store)}(given[{given.index(name)}], outputs[{place}])"]

    def result(form: Any) -> str:
        kind, content = form
        if kind in ("tuple", "list"):
            return _tuple(map(result, content)) if kind == "tuple" else f"[{', '.join(map(result, content))}]"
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


def _tuple(items: Any) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
