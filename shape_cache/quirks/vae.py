"""What is compiled in a VAE, where its repeated blocks will not do."""

from __future__ import annotations

from collections import Counter

from torch import nn


def vae_blocks(model: nn.Module, own_parts: dict[str, nn.Module], scope: str) -> dict[str, nn.Module] | None:
    """By path. `own_parts` are its modules by path, less the layers that the host manages."""
    if any(isinstance(part, nn.Conv3d) for part in model.modules()):
        return _hand_written_layers(own_parts)
    if scope == "whole":  # nothing calls a VAE's own forward
        return {name: half for name, half in model.named_children() if len(list(half.children())) > 1}
    return None


def _hand_written_layers(own_parts: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """A video VAE's blocks carry frames from one call to the next, which a graph cannot. Its norms do not."""
    leaves = {
        path: part
        for path, part in own_parts.items()
        if not (isinstance(part, nn.Conv3d) or list(part.children()))
        and not type(part).forward.__module__.startswith("torch.")
    }
    counts = Counter(map(type, leaves.values()))
    return {path: leaf for path, leaf in leaves.items() if counts[type(leaf)] > 1}
