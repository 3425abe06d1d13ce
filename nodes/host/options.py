"""ComfyUI's `transformer_options` as the engine sees them."""

from __future__ import annotations

from typing import Any

from comfy import model_management
from torch import nn

from ...shape_cache.blocks.arguments import Arguments
from ...shape_cache.blocks.host import Options
from ...shape_cache.blocks.host.options import Attend
from ...shape_cache.blocks.patches import listed_in, on_modules, options_state, refuse
from ...shape_cache.blocks.stock import Place
from ...shape_cache.compiler import Inline, Site
from ..attention import calls, choice, plain
from ..attention.calls import OVERRIDE
from ..quirks import attention_patches
from . import patches
from .layers import LAYERS


class ComfyOptions(Options):
    argument = "transformer_options"

    state = staticmethod(options_state)

    def check(self, block: nn.Module, forward: Any, arguments: Arguments, scope: str) -> None:
        model_management.throw_exception_if_processing_interrupted()
        inside = patches.inside_block if scope == "blocks" else patches.inside_model
        chosen = [] if OVERRIDE in (arguments.options or ()) else choice.chosen_in(block)
        refuse(on_modules(block, forward, LAYERS) + inside(block, arguments.options) + chosen)

    def for_a_probe(self, name: str, value: Any) -> Any:
        return {**value, "prefetch_dynamic_vbars": False} if name == self.argument else value

    def traced(self, block: nn.Module, options: Any) -> Any:
        options = self.unpatched(block, options)
        if not isinstance(options, dict):
            return options
        # In one order, so that a patch which comes and goes changes nothing that torch guards.
        return dict(sorted({**options, OVERRIDE: calls.stand_in}.items(), key=lambda item: str(item[0])))

    def unpatched(self, block: nn.Module, options: Any) -> Any:
        if isinstance(options, dict):
            options = attention_patches.without(block, options)
            options.pop(OVERRIDE, None)
        return options

    def has_patches(self, options: Any) -> bool:
        return isinstance(options, dict) and bool(OVERRIDE in options or listed_in(options))

    def has_attention_patches(self, options: Any) -> bool:
        return isinstance(options, dict) and (OVERRIDE in options or attention_patches.are_listed(options))

    def attention(self, site: Site, block: nn.Module, options: Any) -> Attend:
        return attention_patches.around(calls.caller(site.target), block, options)

    def inline_attention(self, site: Site, block: nn.Module, options: Any) -> Inline | None:
        return None if attention_patches.are_called(block, options) else plain.inline(site, options)

    def code_of_calls(self) -> list[Place]:
        # Cancel is among them: a shortcut turns the next call away, and `check` then raises.
        torchs = [(nn.functional, "linear"), (nn.functional, "conv2d")]
        return [(model_management, "interrupt_processing"), *torchs, *plain.code_of_calls()]
