"""Weightless stand-ins for the layers that a host manages.

A stand-in is traced in its layer's place. It puts one opaque operation in the graph, promising a
shape and a dtype; when the graph runs, that operation calls the live layer.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..compiler.opaque import autocast_dtype, fetch_weights, opaque


class HiddenWeight:
    """Stands where a weight was. Any use of it fails the trace; None could be taken for "no bias"."""


class StandIn(nn.Module):
    """Also stands in for a managed layer of unknown kind, whose call then fails the trace."""

    sizes: ClassVar[tuple[str, ...]] = ()  # the attributes that fix the layer's weight shapes
    calls_layer = True  # and so runs the patches on it
    live_path: str

    def forward(self, input: Tensor) -> Tensor:
        shape, dtype = self.result(input)
        return opaque("layer", self.live_path, [input], shape, dtype)

    def result(self, input: Tensor) -> tuple[list[int], torch.dtype]:
        raise TypeError(f"the result of the layer {self.live_path} is not known")


class Linear(StandIn, nn.Linear):
    sizes = ("in_features", "out_features")

    def result(self, input: Tensor) -> tuple[list[int], torch.dtype]:
        if input.shape[-1] != self.in_features:  # makes the feature width a constant of the graph
            raise ValueError(f"the input of {self.live_path} has the wrong width")
        return [*input.shape[:-1], self.out_features], _product_dtype(input)


class _Norm(StandIn):
    def result(self, input: Tensor) -> tuple[list[int], torch.dtype]:
        # Only autocast changes a norm's dtype, and tracing the mimic takes time on every restore.
        return list(input.shape), input.dtype if autocast_dtype(input) is None else self.mimic(input).dtype

    def mimic(self, input: Tensor) -> Tensor:
        """Torch's own function, which the compiler drops as unused."""
        raise NotImplementedError


class LayerNorm(_Norm, nn.LayerNorm):
    sizes = ("normalized_shape", "elementwise_affine")

    def mimic(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape)


class RMSNorm(_Norm, nn.RMSNorm):
    sizes = ("normalized_shape", "elementwise_affine")

    def mimic(self, input: Tensor) -> Tensor:
        return functional.rms_norm(input, list(self.normalized_shape))


class GroupNorm(_Norm, nn.GroupNorm):
    sizes = ("num_channels", "affine")

    def mimic(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups)


class FusedGroupNorm(GroupNorm):
    """Computes in the graph, with only the weights fetched. In a residual block there is little else to fuse."""

    calls_layer = False

    def forward(self, input: Tensor) -> Tensor:
        if not self.affine:
            return functional.group_norm(input, self.num_groups, eps=self.eps)
        weight, bias = fetch_weights(self.live_path, 2, [self.num_channels], input)
        return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


class FusedLayerNorm(LayerNorm):
    """Like `FusedRMSNorm`, it is called live under autocast, where its weights may be wider than its input."""

    calls_layer = False

    def forward(self, input: Tensor) -> Tensor:
        if autocast_dtype(input) is not None:
            return super().forward(input)
        has_bias = self.bias is not None
        weights = fetch_weights(self.live_path, 1 + has_bias, self.normalized_shape, input)
        return functional.layer_norm(
            input, self.normalized_shape, weights[0], weights[1] if has_bias else None, self.eps
        )


class FusedRMSNorm(RMSNorm):
    calls_layer = False

    def forward(self, input: Tensor) -> Tensor:
        if autocast_dtype(input) is not None:
            return super().forward(input)
        weights = fetch_weights(self.live_path, 1, self.normalized_shape, input)
        return functional.rms_norm(input, list(self.normalized_shape), weights[0], self.eps)


FUSED: dict[type, type[nn.Module]] = {GroupNorm: FusedGroupNorm, LayerNorm: FusedLayerNorm, RMSNorm: FusedRMSNorm}
UNFUSED: dict[type, type[nn.Module]] = {FusedLayerNorm: LayerNorm, FusedRMSNorm: RMSNorm}


class _Conv(StandIn):
    """Works its shape out: torch's own function would guard on the sizes by which it chooses a kernel."""

    sizes = ("in_channels", "out_channels", "kernel_size", "groups")

    def result(self: Any, input: Tensor) -> tuple[list[int], torch.dtype]:
        axes = len(self.kernel_size)
        if input.shape[-axes - 1] != self.in_channels:  # makes the channel count a constant of the graph
            raise ValueError(f"the input of {self.live_path} has the wrong number of channels")
        lengths = list(input.shape[-axes:])
        if self.padding != "same":
            for axis in range(axes):
                padding = 0 if self.padding == "valid" else self.padding[axis]
                reach = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
                lengths[axis] = (lengths[axis] + 2 * padding - reach) // self.stride[axis] + 1
        return [*input.shape[: -axes - 1], self.out_channels, *lengths], _product_dtype(input)


def _product_dtype(input: Tensor) -> torch.dtype:
    cast = autocast_dtype(input)
    return input.dtype if cast is None or input.dtype == torch.float64 else cast


class Conv1d(_Conv, nn.Conv1d):
    pass


class Conv2d(_Conv, nn.Conv2d):
    pass


class Conv3d(_Conv, nn.Conv3d):
    pass


def layer_kind(layer: nn.Module) -> type[StandIn]:
    cls: type = type(layer)
    kind = _kind_of_class(cls)
    # Quantised linear layers often derive from Module alone.
    return Linear if kind is StandIn and hasattr(layer, "in_features") and hasattr(layer, "out_features") else kind


@functools.lru_cache(maxsize=256)
def _kind_of_class(cls: type) -> type[StandIn]:
    kinds: tuple[type[StandIn], ...] = (Linear, LayerNorm, RMSNorm, GroupNorm, Conv1d, Conv2d, Conv3d)
    return next((kind for kind in kinds if issubclass(cls, kind.__bases__[-1])), StandIn)
