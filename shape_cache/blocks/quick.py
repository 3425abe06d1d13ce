"""Quick ways through plain layers, for hosts to offer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..compiler import Inline, Site
from ..compiler.modules import unpatched_parameters
from ..compiler.opaque import ALIGNMENT, UNBIASED, WEIGHTS, product, written
from .promises import promised

PLAIN_TENSORS = (Tensor, nn.Parameter)

_linear = functional.linear
_settings = operator.attrgetter("stride", "padding", "dilation", "groups")


class Quick(NamedTuple):
    """A way through a layer that checks nothing. Its owner is the layer's table of parameters."""

    inline: Inline
    takes: Callable[[Any], Any]  # whether it is right for this layer as it is now, and so while a `Watch` holds
    read: tuple[str, ...] = ()  # the parameters that the program's own kernels read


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


def quick_weights(site: Site) -> Quick:
    """Those of a norm."""

    def takes(layer: Any) -> bool:
        parameters = unpatched_parameters(layer)
        shape = getattr(layer, "normalized_shape", None) or [layer.num_channels]
        if not (parameters and fits(parameters, site, shape)) or parameters["weight"].device != site.device:
            return False
        return parameters["weight"].ndim == len(shape) and site.tensors == 1 + (parameters.get("bias") is not None)

    names = ("weight", "bias")[: site.tensors]
    found = [f"owners[{site.number}][{name!r}]" for name in names]
    if site.device != torch.device("cpu"):  # whose kernels read from any address
        found = [f"aligned({weight})" for weight in found]
    return Quick(Inline.of(f"{site.result} = {written(found)}", aligned=aligned), takes, names)


def quick_convolution(site: Site, layer: nn.Module) -> Quick:
    settings = _settings(layer)

    def takes(layer: Any) -> bool:
        parameters = unpatched_parameters(layer)
        if not (parameters and fits(parameters, site, [layer.out_channels]) and parameters.get("bias") is not None):
            return False
        return not has_replaced_convolution(layer) and layer.padding_mode == "zeros" and _settings(layer) == settings

    arguments = f"owners[{site.number}], {site.input}, sites[{site.number}], {site.shape}, {settings}"
    inline = Inline.of(f"{site.result} = convolved({arguments})", convolved=_convolved)
    return Quick(inline, takes, ("bias",) * (site.kind == UNBIASED))


def _convolved(parameters: dict[str, Any], input: Tensor, site: Site, shape: tuple[int, ...], settings: Any) -> Any:
    weight, bias, is_apart = parameters["weight"], parameters["bias"], site.kind == UNBIASED
    result = promised(torch.conv2d(input, weight, None if is_apart else bias, *settings), site, shape, input.device)
    return (result, aligned(bias)) if is_apart else result


def has_replaced_convolution(layer: nn.Module) -> bool:
    """The convolution itself, whose replacement must get the bias too."""
    return "_conv_forward" in layer.__dict__ or functional.conv2d is not torch.conv2d


def _refuse(site: Site, found: int, expected: int) -> None:
    raise TypeError(f"{site.target} returned {found} values, where the graph expects {expected}")
