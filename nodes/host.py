"""ComfyUI as the engine sees it: which layers it manages, and which patches a graph cannot take."""

from __future__ import annotations

import importlib.metadata
from typing import Any

from comfy import model_management, ops
from comfy.ldm.modules import attention as comfy_attention
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ..shape_cache.errors import Miss
from ..shape_cache.host import Host
from . import attention

# Patches that blocks run themselves. Others run between blocks and need nothing; one that a block
# does read is traced, with its guards, because the graph gets the whole of the options.
_PATCHES_IN_BLOCKS = ("attn", "middle_patch", "mlp_patch")


class ComfyHost(Host):
    manages_weights = True
    options_argument = "transformer_options"

    def manages(self, layer: nn.Module) -> bool:
        return isinstance(layer, ops.CastWeightBiasOp)

    def plain_class(self, layer: nn.Module) -> type[nn.Module] | None:
        for plain in (nn.LayerNorm, nn.RMSNorm):
            stock = getattr(ops.disable_weight_init, plain.__name__)
            if type(layer).forward is stock.forward and layer.weight is None:
                return plain
        return None

    def packages(self) -> dict[str, str]:
        try:
            return {"comfy-kitchen": importlib.metadata.version("comfy-kitchen")}
        except importlib.metadata.PackageNotFoundError:
            return {}

    def check(self, block: nn.Module, options: Any, scope: str) -> None:
        model_management.throw_exception_if_processing_interrupted()
        options = options or {}
        patches = [
            name for group in ("patches", "patches_replace") for name, used in options.get(group, {}).items() if used
        ]
        if scope == "blocks":
            patches = [name for name in patches if name.startswith(_PATCHES_IN_BLOCKS)]
        else:
            if any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()):
                patches.append("a diffusion model wrapper")
            if attention.OVERRIDE in options:  # it may read the block index, which a whole graph never sets
                patches.append("an attention override")
        if patches:
            raise Miss(f"a patch runs inside it ({', '.join(patches)})")
        if attention.OVERRIDE not in options and _prefers_other_attention(block):
            raise Miss("the checkpoint chooses its own attention for it")

    def traced_options(self, options: Any) -> Any:
        if not isinstance(options, dict):
            return options
        # The job's own override comes and goes without changing the keys or their order.
        others = {name: value for name, value in options.items() if name != attention.OVERRIDE}
        return {**others, attention.OVERRIDE: attention.stand_in}

    def runs_foreign_code(self, options: Any) -> bool:
        return attention.OVERRIDE in (options or ())

    def call_opaque(self, target: str, tensors: list[Tensor], options: Any) -> Tensor:
        return attention.call(target, tensors, options)

    def must_raise(self, error: Exception) -> bool:
        cancelled = isinstance(error, model_management.InterruptProcessingException)
        return cancelled or super().must_raise(error) or bool(model_management.is_oom(error))


def _prefers_other_attention(block: nn.Module) -> bool:
    """In ComfyUI after 0.33. Any override, and so the stand-in, would silence that choice."""
    choice = getattr(comfy_attention, "ComfyAttention", None)
    return choice is not None and any(isinstance(part, choice) and part.function for part in block.modules())
