"""Finds a model's regions from its structure alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from .architecture import code_hash, model_hash, parts, structure_hash
from .host import Host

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


def discover(model: nn.Module, host: Host, scope: str) -> Plan:
    blocks = host.blocks(model, scope)
    if blocks is None:
        blocks = (_repeated_blocks(model, host) if scope == "blocks" else None) or {"": model}
    groups: dict[str, dict[str, nn.Module]] = {}
    for path, block in blocks.items():
        groups.setdefault(structure_hash(block, host), {})[path] = block
    firsts = [next(iter(group.items())) for group in groups.values()]
    names = Counter(type(block).__name__ for _, block in firsts)
    regions = []
    for (id, group), (path, block) in zip(groups.items(), firsts, strict=True):
        name = type(block).__name__
        regions.append(RegionPlan(id, f"{name} at {path}" if names[name] > 1 else name, name, tuple(group)))
    code = code_hash([block for _, block in firsts], host)
    return Plan(model_hash(model, host), type(model).__name__, code, tuple(regions), _share(model, blocks, host))


def _share(model: nn.Module, blocks: dict[str, nn.Module], host: Host) -> float:
    """Convolutions count only inside a region: by themselves they have nothing to gain."""
    chosen = {part for block in blocks.values() for _, part in parts(block, host)}
    members = (member for _, part in parts(model, host) if isinstance(part, _LISTS) for member in part.children())
    stacked = {part for member in members if not _is_single_layer(member, host) for _, part in parts(member, host)}
    inside = sum(_weights(part, host) for part in chosen)
    left = sum(_weights(part, host) for part in stacked - chosen if not hasattr(part, "kernel_size"))
    return inside / (inside + left) if inside else 1.0


def _weights(module: nn.Module, host: Host) -> int:
    """By a managed layer's sizes, since its weight may be packed."""
    if not host.manages(module):
        return sum(weight.numel() for weight in module.parameters(recurse=False))
    sizes = vars(host.described(module))
    inputs, outputs = (sizes.get(f"{side}_features") or sizes.get(f"{side}_channels", 0) for side in ("in", "out"))
    return int(inputs * outputs * math.prod(sizes.get("kernel_size", ())))


def vae_blocks(model: nn.Module, host: Host, scope: str) -> dict[str, nn.Module] | None:
    """`Host.blocks` for a VAE."""
    if any(isinstance(part, nn.Conv3d) for part in model.modules()):
        return _hand_written_layers(model, host)
    if scope == "whole":  # nothing calls a VAE's own forward
        return {name: half for name, half in model.named_children() if len(list(half.children())) > 1}
    return None


def _hand_written_layers(model: nn.Module, host: Host) -> dict[str, nn.Module]:
    """A video VAE's blocks carry frames from one call to the next, which a graph cannot. Its norms do not."""
    leaves = {
        path[1:]: part
        for path, part in parts(model, host)
        if not (host.manages(part) or isinstance(part, nn.Conv3d) or list(part.children()))
        and not type(part).forward.__module__.startswith("torch.")
    }
    counts = Counter(map(type, leaves.values()))
    return {path: leaf for path, leaf in leaves.items() if counts[type(leaf)] > 1}


def _repeated_blocks(model: nn.Module, host: Host) -> dict[str, nn.Module]:
    classes = Counter(type(module) for module in model.modules())
    found = dict(_stacked_blocks(model, "", classes, host)) or dict(_alike_siblings(model, "", host))
    # Their like outside any stack, such as the middle blocks of a VAE, share their buckets.
    kinds = {type(block) for block in found.values()}
    structures = {structure_hash(block, host) for block in found.values()}
    taken = {part for block in found.values() for part in block.modules()}
    for path, module in model.named_modules():
        if type(module) in kinds and module not in taken and structure_hash(module, host) in structures:
            found[path] = module
    return found


def _stacked_blocks(parent: nn.Module, prefix: str, classes: Counter[type], host: Host) -> _Found:
    """Members of a list or sequence that have several layers and are not just a stage of smaller blocks."""
    for name, child in parent.named_children():
        inner = list(_stacked_blocks(child, f"{prefix}{name}.", classes, host))
        listed = isinstance(parent, _LISTS) or (isinstance(parent, nn.Sequential) and classes[type(child)] > 1)
        if type(child) is nn.Sequential and len(list(parent.children())) == 1:  # wrapped, not stacked
            listed = False
        if (
            listed
            and not isinstance(child, _LISTS)
            and _layer_count(child, host) > 1
            and not _is_stage(child, inner, host)
        ):
            yield prefix + name, child
        else:
            yield from inner


def _is_stage(module: nn.Module, inner: list[tuple[str, nn.Module]], host: Host) -> bool:
    """A UNet level or a spatial transformer: it loops over blocks that hold most of its layers.

    A block's feed-forward `Sequential` does not make it one. Layers are counted, not weights,
    because a quantised weight's size depends on how it is packed.
    """
    if isinstance(module, nn.Sequential):
        return bool(inner)
    members = {member for part in module.modules() if isinstance(part, _LISTS) for member in part.children()}
    return 2 * sum(_layer_count(block, host) for _, block in inner if block in members) > _layer_count(module, host)


def _alike_siblings(parent: nn.Module, prefix: str, host: Host) -> _Found:
    """For a model with no such stack: children of one parent with the same class and weight shapes."""
    hashes = {
        name: structure_hash(child, host)
        for name, child in parent.named_children()
        if _layer_count(child, host) and not isinstance(child, _LISTS) and not _is_single_layer(child, host)
    }
    counts = Counter(hashes.values())
    for name, child in parent.named_children():
        if name in hashes and counts[hashes[name]] > 1:
            yield prefix + name, child
        else:
            yield from _alike_siblings(child, f"{prefix}{name}.", host)


def _is_single_layer(module: nn.Module, host: Host) -> bool:
    return host.manages(module) or (type(module).__module__.startswith("torch.") and not list(module.children()))


def _layer_count(module: nn.Module, host: Host) -> int:
    weights = (next(part.parameters(recurse=host.manages(part)), None) for _, part in parts(module, host))
    return sum(weight is not None for weight in weights)
