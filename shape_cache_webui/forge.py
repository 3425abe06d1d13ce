"""Forge and Forge Neo as the engine sees them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from shape_cache.blocks import stand_ins, stock
from shape_cache.blocks.arguments import Arguments
from shape_cache.blocks.host import Host, Layers, Options, Process
from shape_cache.blocks.host.options import Attend
from shape_cache.blocks.patches import GROUPS, Finding, listed_in, named_by_block, on_modules, options_state, refuse
from shape_cache.buckets.workload import Workload
from shape_cache.compiler import Site
from shape_cache.compiler.modules import CALL_METHODS, has_hooks, is_class_method
from shape_cache.compiler.opaque import ATTENTION, autocast_dtype, opaque

_ALTERED_WEIGHT = ("forge_online_loras", "weight_function", "bias_function", "scale_weight", "add")
_LATENT_SCALE = 8


class Attention(stand_ins.StandIn):
    """A UNet's attention, with its projections. It has nothing to fuse, and most of its kinds cannot be traced."""

    def forward(  # type: ignore[override]
        self, x: Tensor, context: Tensor | None = None, value: None = None, mask: None = None, **_: Any
    ) -> Tensor:
        if value is not None or mask is not None:
            raise TypeError("attention was given a value or a mask")
        tensors = [x] if context is None else [x, context]
        return opaque(ATTENTION, self.live_path, tensors, list(x.shape), autocast_dtype(x) or x.dtype)


class ForgeLayers(Layers):
    manages_weights = True

    def manages(self, layer: nn.Module) -> bool:
        return type(layer).__module__.startswith("backend.operations") or _is_attention(layer)

    def described(self, layer: Any) -> nn.Module:
        """A GGUF or 4-bit linear layer keeps its sizes only in its weight."""
        described: nn.Module = layer
        if type(layer).__name__ == "Linear" and "in_features" not in vars(layer):
            described = _sized_linear(*(getattr(layer.weight, "quant_state", None) or layer.weight).shape)
        return described

    def stand_in(self, layer: nn.Module) -> type[nn.Module]:
        if _is_attention(layer):
            return Attention
        kind = super().stand_in(layer)
        if kind not in stand_ins.FUSED or _has_altered_weight(layer) or not _is_stock_norm(type(layer)):
            return kind
        return kind.__bases__[-1] if layer.weight is None else stand_ins.FUSED[kind]

    def code_of(self, layer: nn.Module) -> list[stock.Place]:
        is_skipped = stand_ins.layer_kind(layer) in stand_ins.FUSED or _is_attention(layer)
        return stock.places(type(layer), CALL_METHODS) if is_skipped else []

    def state_of(self, part: nn.Module) -> Callable[[Any], Hashable] | None:
        if _is_attention(part):
            return _is_patched_attention
        return self._norm_state if self.manages(part) and stand_ins.layer_kind(part) in stand_ins.FUSED else None

    def _norm_state(self, layer: nn.Module) -> Hashable:
        return self.is_patched(layer), _has_altered_weight(layer), layer.weight is None

    def weights(self, layer: Any, site: Site) -> list[Tensor]:
        return [layer.weight, layer.bias] if site.tensors == 2 else [layer.weight]


class ForgeOptions(Options):
    argument = "transformer_options"

    def state(self, options: Any) -> Hashable:
        options = options | {"block_index": 0}  # which the blocks before a UNet's first transformer do not get
        return options_state(options), *map(callable, options.values())

    def workload(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workload | None:
        x, context = next(iter(args), None), kwargs.get("context")
        if not isinstance(x, Tensor) or x.ndim != 4:
            return None
        sides = kwargs.get("transformer_options", {}).get("cond_or_uncond") or [0]
        return Workload(
            *(x.shape[3] * _LATENT_SCALE, x.shape[2] * _LATENT_SCALE),
            batch=max(len(x) // len(sides), 1),
            guidance=len(set(sides)) > 1,
            prompt_tokens=context.shape[1] if isinstance(context, Tensor) and context.ndim == 3 else None,
        )

    def check(self, block: nn.Module, forward: Any, arguments: Arguments, scope: str) -> None:
        options = arguments.options or {}
        functions = [(name, [value]) for name, value in options.items() if callable(value)]
        patched = (name for name, part in block.named_children() if _is_patched_attention(part))
        replaced = [Finding.of(f"a replaced {name}", paths=name) for name in patched]
        named = named_by_block(block, _LAYERS, [*listed_in(options), *functions])
        refuse([*on_modules(block, forward, _LAYERS), *named, *replaced])

    def traced(self, block: nn.Module, options: Any) -> Any:
        """In one order, so that an entry which comes and goes changes nothing that torch guards."""
        if not isinstance(options, dict):
            return options
        options = {group: {} for group in GROUPS} | options
        if _is_stock_unet_block(block):
            # It reads its place only to look patches up, and one that would find a patch runs eagerly.
            options |= {"block": None, "block_index": 0}
        return dict(sorted(options.items(), key=lambda item: str(item[0])))

    def attention(self, site: Site, block: nn.Module, options: Any) -> Attend:
        return lambda visit, tensors: visit.block.get_submodule(site.target)(
            *tensors, transformer_options=visit.options
        )


class ForgeProcess(Process):
    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return take_flags, (vars(sys.modules["backend.args"].args),)


_LAYERS = ForgeLayers()
FORGE = Host(_LAYERS, ForgeOptions(), ForgeProcess())


def take_flags(flags: dict[str, Any]) -> None:
    """In a worker. The flags choose the device and the attention function when Forge's modules are imported."""
    from backend.args import args

    vars(args).update(flags)


def _has_altered_weight(layer: nn.Module) -> bool:
    return any(getattr(layer, name, None) not in (None, False, {}, []) for name in _ALTERED_WEIGHT)


def _is_stock_norm(cls: type) -> bool:
    known = [base for base in cls.__mro__ if base.__module__.startswith(("backend.operations", "torch.nn."))]
    return stock.has_stock_methods(cls, CALL_METHODS, known)


def _is_attention(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("backend.nn.unet", "CrossAttention")


def _is_patched_attention(module: nn.Module) -> bool:
    """Such a patch may read what the block adds to the options, or change the number of tokens."""
    if not _is_attention(module):
        return False
    is_own = is_class_method(module, "forward", module.forward) and stock.is_stock(type(module), "forward")
    return has_hooks(module) or not is_own


def _is_stock_unet_block(block: nn.Module) -> bool:
    """A residual block hands its options only to a function among them, and then runs eagerly."""
    cls = type(block)
    return cls.__module__ == "backend.nn.unet" and stock.has_stock_methods(cls, ("forward", "_forward"), cls.__mro__)


@functools.lru_cache(maxsize=256)
def _sized_linear(out_features: int, in_features: int) -> nn.Module:
    described = nn.Module()
    vars(described).update(in_features=in_features, out_features=out_features)
    return described
