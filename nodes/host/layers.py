"""ComfyUI's layers as the engine sees them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from comfy import ops
from torch import nn

from ...shape_cache.blocks.host import Layers
from ...shape_cache.blocks.stand_ins import FUSED, layer_kind
from ...shape_cache.compiler import Operation, Site
from ...shape_cache.compiler.opaque import UNBIASED
from ...shape_cache.kernels.packed import Unpacker
from ..attention import choice
from ..kernels import activations, convolutions
from ..layers import paging, weights
from . import direct


class ComfyLayers(Layers):
    manages_weights = True

    stand_in = staticmethod(weights.stand_in)
    disguise = staticmethod(weights.disguise)
    is_patched = staticmethod(weights.is_patched)
    has_effects = staticmethod(weights.has_effects)
    unpatched = staticmethod(weights.unpatched)
    code_of = staticmethod(weights.code_of)
    quick = staticmethod(direct.quick)
    rewinder = staticmethod(paging.rewinder)

    def manages(self, layer: nn.Module) -> bool:
        return isinstance(layer, ops.CastWeightBiasOp)

    def state_of(self, part: nn.Module) -> Callable[[Any], Hashable] | None:
        if choice.is_choice(part):
            return choice.has_chosen
        return weights.norm_state if self.manages(part) and layer_kind(part) in FUSED else None

    def operation(self, site: Site, layer: nn.Module, live: Operation, unpack: Unpacker | None) -> Operation:
        operation = direct.operation_for(site, layer, live, unpack) if unpack else live
        if site.kind == UNBIASED:
            return convolutions.without_bias(site, layer, operation, is_direct=operation is not live)
        return activations.before(operation, site) if site.kind in activations.KINDS else operation

    weights = staticmethod(weights.of_norm)


LAYERS = ComfyLayers()
