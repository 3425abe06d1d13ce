"""The operations that answer a running graph from the live block.

Each gives what the graph was promised, or raises. A host has quicker ones for the layers that it knows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .compiler import Inline, Operation, Site
from .compiler.modules import unpatched_parameters
from .compiler.opaque import ALIGNMENT, ATTENTION, WEIGHTS, product, watched_copy
from .errors import Miss

if TYPE_CHECKING:
    from .call import Call
    from .host import Host
    from .run import Run

PLAIN_TENSORS = (Tensor, nn.Parameter)
_linear = functional.linear


class BrokenPromise(Exception):
    """Live code has given what the graph cannot go on with."""

    def __init__(self, words: str, site: Site, result: Tensor, changed_input: Tensor | None = None) -> None:
        super().__init__(words)
        self.site, self.result, self.changed_input = site, result, changed_input


class OverwrittenInput(BrokenPromise, Miss):
    """It says nothing against the bucket."""


class Visit:
    """One call of a block, as its attention sees it."""

    __slots__ = ("args", "attention_calls", "block", "kwargs", "options", "state")

    def __init__(self, block: nn.Module, options: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.block, self.options, self.args, self.kwargs = block, options, args, kwargs
        self.state: dict[str, Any] = {}  # what the host keeps from one attention call to the next
        self.attention_calls = 0  # that have ended

    @classmethod
    def of(cls, call: Call) -> Visit:
        return cls(call.block, call.options, call.args, call.kwargs)


class Quick(NamedTuple):
    """A way through a layer that checks nothing. Its owner is the layer's table of parameters."""

    inline: Inline
    takes: Callable[[Any], Any]  # whether it is right for this layer as it is now, and so while a `Watch` holds
    read: tuple[str, ...] = ()  # the parameters that the program's own kernels read


def owners_for(sites: tuple[Site, ...], call: Call) -> list[Any]:
    return [None if site.kind == ATTENTION else call.twin.layers[site.target] for site in sites]


def operations_for(sites: tuple[Site, ...], call: Call, run: Run | None) -> list[Operation]:
    """They serve any call that the same shortcut takes. Without a `run`, every layer is called as eager calls it."""
    operations = []
    for site in sites:
        if site.kind == ATTENTION:
            operation = _attention(site, attention_of(site, call))
        elif site.kind == WEIGHTS:
            operation = _weights(site, call.host.weights)
        else:
            operation = call.host.layer(site, call.twin.layers[site.target], live_layer(site, call.host), run)
        operations.append(_under_autocast(operation, call.device.type, site.autocast) if site.autocast else operation)
    return operations


def fits(parameters: dict[str, Any] | None, site: Site, shape: Sequence[int]) -> bool:
    """Whether a layer has a plain weight whose shape starts in this way, and a bias that a kernel can read, or none."""
    if not parameters or parameters.get("weight") is None:
        return False
    weight, bias = parameters["weight"], parameters.get("bias")
    return (
        weight.shape[: len(shape)] == tuple(shape)
        and all(
            type(tensor) in PLAIN_TENSORS and tensor.dtype is site.dtype and tensor.is_contiguous()
            for tensor in ([weight] if bias is None else [weight, bias])
        )
        and (bias is None or bias.shape == (weight.shape if site.kind == WEIGHTS else weight.shape[:1]))
    )


def aligned(weight: Tensor) -> Tensor:
    return weight.clone() if weight.data_ptr() % ALIGNMENT else weight


def checked_linear(site: Site, parameters: dict[str, Any], input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """On plain parameters. Torch's own function keeps the dtype and the device, so only the rest is looked at."""
    linear = functional.linear
    result = linear(input, parameters["weight"], parameters["bias"])
    if result.shape != shape or type(linear) is not BuiltinFunctionType or not result.is_contiguous():
        return promised(result, site, shape, input.device)
    return result


def quick_linear(site: Site) -> Quick | None:
    """For a class that does what torch's own does."""
    if functional.linear is not _linear or type(_linear) is not BuiltinFunctionType:
        return None

    def takes(layer: Any) -> bool:
        parameters = unpatched_parameters(layer)
        return "bias" in (parameters or ()) and fits(parameters, site, [layer.out_features])

    weights = f"owners[{site.number}]['weight'], owners[{site.number}]['bias']"
    found, expected = f"{site.result}.numel()", product(site.sizes)
    lines = (
        f"{site.result} = rowwise_linear({site.input}, {weights})",
        # A weight's `data` can be set unseen. Torch then refuses another dtype or device itself.
        f"if {found} != {expected}: refuse(sites[{site.number}], {found}, {expected})",
    )
    return Quick(Inline.of(*lines, rowwise_linear=_linear, refuse=_refuse), takes)


def _refuse(site: Site, found: int, expected: int) -> None:
    raise TypeError(f"{site.target} returned {found} values, where the graph expects {expected}")


def live_layer(site: Site, host: Host) -> Operation:
    is_patched = host.is_patched

    def operation(layer: nn.Module, input: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not is_patched(layer):
            return promised(layer(input), site, shape, input.device)
        # A patch gets a copy and its result is copied: kernels overwrite both in place, and a patch may keep them.
        copy, is_written = watched_copy(input)
        result = layer(copy)
        if is_written():
            raise OverwrittenInput(f"a patch on {site.target} overwrites the layer's input", site, result, copy)
        del copy, is_written
        return promised(result.clone(), site, shape, input.device)

    return operation


def promised(result: Tensor, site: Site, shape: tuple[int, ...], device: torch.device | None) -> Tensor:
    if result.shape != shape or result.dtype is not site.dtype or result.device != device:
        raise BrokenPromise(
            f"{ATTENTION if site.kind == ATTENTION else site.target} returned {result.dtype} {list(result.shape)} "
            f"on {result.device}, where the graph expects {site.dtype} {list(shape)} on {device}",
            *(site, result),
        )
    if result.is_contiguous() and not result.data_ptr() % ALIGNMENT:
        return result
    return result.clone(memory_format=torch.contiguous_format)


def attention_of(site: Site, call: Call) -> Callable[[Visit, list[Tensor]], Tensor]:
    attend = call.host.attention(site, call)

    def counted(visit: Visit, tensors: list[Tensor]) -> Tensor:
        result = attend(visit, tensors)
        visit.attention_calls += 1
        return result

    return counted


def _attention(site: Site, attend: Callable[[Visit, list[Tensor]], Tensor]) -> Operation:
    def operation(visit: Visit, tensors: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        device = tensors[0].device
        return promised(attend(visit, tensors), site, shape, device)

    return operation


def _weights(site: Site, weights_of: Callable[[nn.Module, Site], list[Tensor]]) -> Operation:
    dtype, device, count = site.dtype, site.device, site.tensors

    def operation(layer: nn.Module, _: None, shape: tuple[int, ...]) -> list[Tensor]:
        weights = weights_of(layer, site)
        if len(weights) != count:
            raise TypeError(f"{site.target} has {len(weights)} weights, where the graph expects {count}")
        for weight in weights:
            if not (
                weight.dtype is dtype
                and weight.device == device
                and weight.shape == shape
                and weight.is_contiguous()
                and not weight.data_ptr() % ALIGNMENT
            ):
                return [promised(weight.to(device, dtype), site, shape, device) for weight in weights]
        return weights

    return operation


def _under_autocast(operation: Operation, device: str, dtype: torch.dtype) -> Operation:
    """A compiled graph runs with autocast off."""

    def casting(owner: Any, input: Any, shape: tuple[int, ...]) -> Any:
        with torch.autocast(device, dtype):
            return operation(owner, input, shape)

    return casting
