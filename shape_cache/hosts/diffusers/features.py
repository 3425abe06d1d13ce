"""The features of diffusers and accelerate that work by hooks, by the names under which users switch them on."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

# By the start of the hook's class name. Others are spelt out from that name.
_NAMES = {
    "LazyPrefetch": None,
    "LayerExecutionTracker": None,
    "PyramidAttentionBroadcast": "the attention cache (pyramid attention broadcast)",
    "FBC": "first block cache",
    "AlignDevices": "sequential offload",
    "CpuOffload": "model offload",
}


def features_on(part: nn.Module) -> list[str]:
    state = vars(part)
    hooks = [*getattr(state.get("_diffusers_hook"), "hooks", {}).values(), *filter(None, [state.get("_hf_hook")])]
    return list(dict.fromkeys(filter(None, map(_name_of, hooks))))


def _name_of(hook: Any) -> str | None:
    name = type(hook).__name__
    if name == "GroupOffloadingHook":
        kind = getattr(getattr(hook, "config", None), "offload_type", "")
        return "leaf offload" if "leaf" in str(kind).lower() else "group offload"
    words = " ".join(re.findall("[A-Z][a-z]+|[A-Z]+(?![a-z])", re.sub("(Block|Head|Denoiser)?Hook$", "", name))).lower()
    return next((known for start, known in _NAMES.items() if name.startswith(start)), words or name)
