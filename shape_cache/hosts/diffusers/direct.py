"""A quick way through torch's own linear layer."""

from __future__ import annotations

from torch import Tensor, nn

from ...blocks import stock
from ...blocks.quick import PLAIN_TENSORS, checked_linear
from ...compiler import Operation, Site
from ...compiler.modules import CALL_METHODS, unpatched_parameters


def is_stock_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and stock.has_stock_methods(type(layer), CALL_METHODS, [nn.Linear])


def operation_for(site: Site, layer: nn.Module, live: Operation) -> Operation:
    if not is_stock_linear(layer):
        return live

    def operation(layer: nn.Module, input: Tensor, shape: tuple[int, ...]) -> Tensor:
        parameters = unpatched_parameters(layer)
        if parameters is None or type(parameters.get("weight")) not in PLAIN_TENSORS or "bias" not in parameters:
            result: Tensor = live(layer, input, shape)
            return result
        return checked_linear(site, parameters, input, shape)

    return operation
