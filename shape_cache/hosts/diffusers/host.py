"""diffusers as the engine sees it."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from ...blocks import stock
from ...blocks.arguments import Arguments
from ...blocks.host import Host, Layers, Options
from ...blocks.host.options import Attend
from ...blocks.patches import on_modules, refuse
from ...blocks.quick import Quick, quick_linear
from ...compiler import Operation, Site
from ...compiler.modules import CALL_METHODS, has_hooks
from ...errors import Miss
from ...kernels.packed import Unpacker
from . import attention, direct, features, gguf_layers

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOVING_HOOKS = ("accelerate.hooks", "diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting")


class DiffusersLayers(Layers):
    """Linear layers and convolutions are called live, so their LoRAs, quantisation and hooks are in no graph."""

    manages_weights = True
    hook_attributes = ("_diffusers_hook", "_hf_hook", "_old_forward")
    features_on = staticmethod(features.features_on)

    def manages(self, layer: nn.Module) -> bool:
        cls: type = type(self.described(layer))
        return _has_known_result(cls)

    def described(self, layer: nn.Module) -> nn.Module:
        unwrap = getattr(type(layer), "get_base_layer", None)  # PEFT's
        return unwrap(layer) if unwrap else layer

    def has_effects(self, layer: nn.Module) -> bool:
        """The hooks that offload or cast a weight have none."""
        state = vars(layer)
        hooks = [*getattr(state.get("_diffusers_hook"), "hooks", {}).values(), *filter(None, [state.get("_hf_hook")])]
        is_moved = hooks and all(type(hook).__module__ in _MOVING_HOOKS for hook in hooks)
        return has_hooks(layer) if is_moved else self.is_patched(layer)

    def code_of(self, layer: nn.Module) -> list[stock.Place]:
        base = self.described(layer)
        return gguf_layers.code_of(base) if gguf_layers.is_gguf(base) else stock.places(type(layer), CALL_METHODS)

    def operation(self, site: Site, layer: nn.Module, live: Operation, unpack: Unpacker | None) -> Operation:
        if unpack is None or site.autocast:
            return live
        if gguf_layers.is_gguf(base := self.described(layer)):
            return gguf_layers.operation_for(site, base, live, unpack)
        return direct.operation_for(site, layer, live)

    def quick(self, site: Site, layer: nn.Module) -> Quick | None:
        return quick_linear(site) if direct.is_stock_linear(layer) else None


class DiffusersOptions(Options):
    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A model that has taken the LoRA's scale out of the attention's arguments passes on an empty dict."""
        empty = [name for name, value in kwargs.items() if name.endswith("attention_kwargs") and value == {}]
        return kwargs | dict.fromkeys(empty)

    def for_a_probe(self, name: str, value: Any) -> Any:
        return None if name.endswith("attention_kwargs") else value  # the model would scale its LoRAs by it

    def attention(self, site: Site, block: nn.Module, options: Any) -> Attend:
        return attention.caller(site.target)

    def code_of_calls(self) -> list[stock.Place]:
        return [(nn.functional, "linear")]

    def check(self, block: nn.Module, forward: Any, arguments: Arguments, scope: str) -> None:
        refuse(on_modules(block, forward, _LAYERS))
        if vars(block).get("peft_config") and any(
            name.endswith("kwargs.scale") and value != 1 for name, value in arguments.leaves.items()
        ):
            raise Miss("a whole model sets the scale of its LoRAs as it runs; use set_adapters, or scope blocks")


_LAYERS = DiffusersLayers()
DIFFUSERS = Host(_LAYERS, DiffusersOptions(), attention.DiffusersProcess())


def host_for(module: nn.Module) -> Host:
    """For a module that comes without a pipeline. A graph can hold any weights but packed ones."""
    return DIFFUSERS if any(map(gguf_layers.is_gguf, module.modules())) else Host()


@functools.lru_cache(maxsize=1024)
def _has_known_result(cls: type[nn.Module]) -> bool:
    """A convolution with a forward of its own, such as a causal one, is traced. A quantised linear layer is not."""
    return issubclass(cls, nn.Linear) or any(cls.forward is kind.forward for kind in _CONVOLUTIONS)
