"""Forge and Forge Neo as the engine sees them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from shape_cache.blocks import stock
from shape_cache.blocks.arguments import Arguments
from shape_cache.blocks.host import Host, Options, Process
from shape_cache.blocks.host.options import Attend
from shape_cache.blocks.patches import GROUPS, Finding, listed_in, named_by_block, on_modules, options_state, refuse
from shape_cache.buckets.workload import Workload
from shape_cache.compiler import Site

from . import forge_attention
from .forge_layers import ForgeLayers, is_patched_attention


class ForgeOptions(Options):
    argument = "transformer_options"

    def state(self, options: Any) -> Hashable:
        options = options | {"block_index": 0}  # which the blocks before a UNet's first transformer do not get
        return options_state(options), *map(callable, options.values())

    def check(self, block: nn.Module, forward: Any, arguments: Arguments, scope: str) -> None:
        options = arguments.options or {}
        functions = [(name, [value]) for name, value in options.items() if callable(value)]
        patched = (name for name, part in block.named_children() if is_patched_attention(part))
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
        return forge_attention.caller(site.target)

    def code_of_calls(self) -> list[stock.Place]:
        return [(nn.functional, "linear"), (nn.functional, "conv2d")]


class ForgeProcess(Process):
    substitute = staticmethod(forge_attention.substitute)

    def worker_setup(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return take_flags, (vars(sys.modules["backend.args"].args),)


_LAYERS = ForgeLayers()
FORGE = Host(_LAYERS, ForgeOptions(), ForgeProcess())


def workload(ratio: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workload | None:
    """`ratio` is the VAE's: a number, or for one that takes videos a function of the frames and two numbers."""
    x, context = next(iter(args), None), kwargs.get("context")
    if not isinstance(x, Tensor) or x.ndim not in (4, 5):
        return None
    frames_of, down, across = ratio if isinstance(ratio, tuple) else (int, ratio, ratio)
    sides = kwargs.get("transformer_options", {}).get("cond_or_uncond") or [0]
    return Workload(
        *(x.shape[-1] * across, x.shape[-2] * down),
        frames=frames_of(x.shape[2]) if x.ndim == 5 else 1,
        batch=max(len(x) // len(sides), 1),
        guidance=len(set(sides)) > 1,
        prompt_tokens=context.shape[1] if isinstance(context, Tensor) and context.ndim == 3 else None,
    )


def take_flags(flags: dict[str, Any]) -> None:
    """In a worker. The flags choose the device and the attention function when Forge's modules are imported."""
    from backend.args import args

    vars(args).update(flags)


def _is_stock_unet_block(block: nn.Module) -> bool:
    """A residual block hands its options only to a function among them, and then runs eagerly."""
    cls = type(block)
    return cls.__module__ == "backend.nn.unet" and stock.has_stock_methods(cls, ("forward", "_forward"), cls.__mro__)
