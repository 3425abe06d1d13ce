"""Finds a model's regions from its structure alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from ..quirks.vae import vae_blocks
from .architecture import code_hash, model_hash, parts, structure_hash
from .host import Layers

_LISTS = (nn.ModuleList, nn.ModuleDict)
_Found = Iterator[tuple[str, nn.Module]]


@dataclass(frozen=True)
class RegionPlan:
    id: str
    name: str
    class_name: str
    paths: tuple[str, ...]  # of its blocks; "" is the model itself
    is_block: bool = True  # else it unpacks a kind of weight, for the blocks' layers


@dataclass(frozen=True)
class Plan:
    """What is compiled in a model. It refers to blocks by path, so it keeps no model alive."""

    model_hash: str
    model_name: str
    code_hash: str
    regions: tuple[RegionPlan, ...]
    share: float  # of the weights in its stacks of blocks, those that are in a region


def discover(model: nn.Module, layers: Layers, scope: str, *, is_vae: bool = False) -> Plan:
    blocks = None
    if is_vae:
        blocks = vae_blocks(model, {path[1:]: it for path, it in parts(model, layers) if not layers.manages(it)}, scope)
    if blocks is None:
        blocks = (_repeated_blocks(model, layers) if scope == "blocks" else None) or {"": model}
    groups: dict[str, dict[str, nn.Module]] = {}
    for path, block in blocks.items():
        groups.setdefault(structure_hash(block, layers), {})[path] = block
    firsts = [next(iter(group.items())) for group in groups.values()]
    names = Counter(type(block).__name__ for _, block in firsts)
    regions = []
    for (id, group), (path, block) in zip(groups.items(), firsts, strict=True):
        name = type(block).__name__
        regions.append(RegionPlan(id, f"{name} at {path}" if names[name] > 1 else name, name, tuple(group)))
    code = code_hash([block for _, block in firsts], layers)
    return Plan(model_hash(model, layers), type(model).__name__, code, tuple(regions), _share(model, blocks, layers))


def _share(model: nn.Module, blocks: dict[str, nn.Module], layers: Layers) -> float:
    """Convolutions count only inside a region: by themselves they have nothing to gain."""
    chosen = {part for block in blocks.values() for _, part in parts(block, layers)}
    members = (member for _, part in parts(model, layers) if isinstance(part, _LISTS) for member in part.children())
    stacked = {part for member in members if not is_single_layer(member, layers) for _, part in parts(member, layers)}
    inside = sum(_weights(part, layers) for part in chosen)
    left = sum(_weights(part, layers) for part in stacked - chosen if not hasattr(part, "kernel_size"))
    return inside / (inside + left) if inside else 1.0


def _weights(module: nn.Module, layers: Layers) -> int:
    """By a managed layer's sizes, since its weight may be packed."""
    if not layers.manages(module):
        return sum(weight.numel() for weight in module.parameters(recurse=False))
    sizes = vars(layers.described(module))
    inputs, outputs = (sizes.get(f"{side}_features") or sizes.get(f"{side}_channels", 0) for side in ("in", "out"))
    return int(inputs * outputs * math.prod(sizes.get("kernel_size", ())))


def _repeated_blocks(model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
    classes = Counter(type(module) for module in model.modules())
    found = dict(_stacked_blocks(model, "", classes, layers)) or dict(_alike_siblings(model, "", layers))
    # Their like outside any stack, such as the middle blocks of a VAE, share their buckets.
    kinds = {type(block) for block in found.values()}
    structures = {structure_hash(block, layers) for block in found.values()}
    taken = {part for block in found.values() for part in block.modules()}
    for path, module in model.named_modules():
        if type(module) in kinds and module not in taken and structure_hash(module, layers) in structures:
            found[path] = module
    return found


def _stacked_blocks(parent: nn.Module, prefix: str, classes: Counter[type], layers: Layers) -> _Found:
    """Members of a list or sequence that have several layers and are not just a stage of smaller blocks."""
    for name, child in parent.named_children():
        inner = list(_stacked_blocks(child, f"{prefix}{name}.", classes, layers))
        listed = isinstance(parent, _LISTS) or (isinstance(parent, nn.Sequential) and classes[type(child)] > 1)
        if type(child) is nn.Sequential and len(list(parent.children())) == 1:  # wrapped, not stacked
            listed = False
        if (
            listed
            and not isinstance(child, _LISTS)
            and _layer_count(child, layers) > 1
            and not _is_stage(child, inner, layers)
        ):
            yield prefix + name, child
        else:
            yield from inner


def _is_stage(module: nn.Module, inner: list[tuple[str, nn.Module]], layers: Layers) -> bool:
    """A UNet level or a spatial transformer: it loops over blocks that hold most of its layers.

    A block's feed-forward `Sequential` does not make it one. Layers are counted, not weights,
    because a quantised weight's size depends on how it is packed.
    """
    if isinstance(module, nn.Sequential):
        return bool(inner)
    members = {member for part in module.modules() if isinstance(part, _LISTS) for member in part.children()}
    if any(_is_attention_like(part, members, layers) for part in module.modules() if part is not module):
        return False
    return 2 * sum(_layer_count(block, layers) for _, block in inner if block in members) > _layer_count(module, layers)


def _is_attention_like(part: nn.Module, members: set[nn.Module], layers: Layers) -> bool:
    """A part with layers of its own beside the lists. Then these hold a block's experts, and no blocks."""
    own = sum(map(layers.manages, part.children()))
    return own >= 4 and not any(part in member.modules() for member in members) and members.isdisjoint(part.modules())


def _alike_siblings(parent: nn.Module, prefix: str, layers: Layers) -> _Found:
    """For a model with no such stack: children of one parent with the same class and weight shapes."""
    hashes = {
        name: structure_hash(child, layers)
        for name, child in parent.named_children()
        if _layer_count(child, layers) and not isinstance(child, _LISTS) and not is_single_layer(child, layers)
    }
    counts = Counter(hashes.values())
    for name, child in parent.named_children():
        if name in hashes and counts[hashes[name]] > 1:
            yield prefix + name, child
        else:
            yield from _alike_siblings(child, f"{prefix}{name}.", layers)


def is_single_layer(module: nn.Module, layers: Layers) -> bool:
    return layers.manages(module) or (type(module).__module__.startswith("torch.") and not list(module.children()))


def has_several_layers(module: nn.Module, layers: Layers) -> bool:
    return _layer_count(module, layers) > 1


def _layer_count(module: nn.Module, layers: Layers) -> int:
    weights = (next(part.parameters(recurse=layers.manages(part)), None) for _, part in parts(module, layers))
    return sum(weight is not None for weight in weights)
