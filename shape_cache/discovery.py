"""Finds a model's regions from its structure alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from .architecture import code_hash, model_hash, structure_hash
from .host import Host

_LISTS = (nn.ModuleList, nn.ModuleDict)
_Found = Iterator[tuple[str, nn.Module]]


@dataclass(frozen=True)
class RegionPlan:
    id: str
    name: str
    paths: tuple[str, ...]  # of its blocks; "" is the model itself


@dataclass(frozen=True)
class Plan:
    """What is compiled in a model. It refers to blocks by path, so it keeps no model alive."""

    model_hash: str
    model_name: str
    code_hash: str
    regions: tuple[RegionPlan, ...]


def discover(model: nn.Module, host: Host, scope: str) -> Plan:
    blocks: dict[str, nn.Module] = {}
    if scope == "blocks":
        classes = Counter(type(module) for module in model.modules())
        blocks = dict(_stacked_blocks(model, "", classes)) or dict(_alike_siblings(model, "", host))
    groups: dict[str, dict[str, nn.Module]] = {}
    for path, block in (blocks or {"": model}).items():
        groups.setdefault(structure_hash(block, host), {})[path] = block
    firsts = [next(iter(group.items())) for group in groups.values()]
    names = Counter(type(block).__name__ for _, block in firsts)
    regions = tuple(
        RegionPlan(id, type(block).__name__ + (f" at {path}" if names[type(block).__name__] > 1 else ""), tuple(group))
        for (id, group), (path, block) in zip(groups.items(), firsts, strict=True)
    )
    code = code_hash([block for _, block in firsts], host)
    return Plan(model_hash(model, host), type(model).__name__, code, regions)


def _stacked_blocks(parent: nn.Module, prefix: str, classes: Counter[type]) -> _Found:
    """Members of a list or sequence that have several layers and are not just a stage of smaller blocks."""
    for name, child in parent.named_children():
        inner = list(_stacked_blocks(child, f"{prefix}{name}.", classes))
        listed = isinstance(parent, _LISTS) or (isinstance(parent, nn.Sequential) and classes[type(child)] > 1)
        if listed and not isinstance(child, _LISTS) and _layer_count(child) > 1 and not _is_stage(child, inner):
            yield prefix + name, child
        else:
            yield from inner


def _is_stage(module: nn.Module, inner: list[tuple[str, nn.Module]]) -> bool:
    """A UNet level or a spatial transformer: it loops over blocks that hold most of its layers.

    A block's feed-forward `Sequential` does not make it one. Layers are counted, not weights,
    because a quantised weight's size depends on how it is packed.
    """
    if isinstance(module, nn.Sequential):
        return bool(inner)
    members = {member for part in module.modules() if isinstance(part, _LISTS) for member in part.children()}
    return 2 * sum(_layer_count(block) for _, block in inner if block in members) > _layer_count(module)


def _alike_siblings(parent: nn.Module, prefix: str, host: Host) -> _Found:
    """For a model with no such stack: children of one parent with the same class and weight shapes."""
    hashes = {
        name: structure_hash(child, host)
        for name, child in parent.named_children()
        if _layer_count(child) and not isinstance(child, _LISTS) and not _is_single_layer(child, host)
    }
    counts = Counter(hashes.values())
    for name, child in parent.named_children():
        if name in hashes and counts[hashes[name]] > 1:
            yield prefix + name, child
        else:
            yield from _alike_siblings(child, f"{prefix}{name}.", host)


def _is_single_layer(module: nn.Module, host: Host) -> bool:
    return host.manages(module) or (type(module).__module__.startswith("torch.") and not list(module.children()))


def _layer_count(module: nn.Module) -> int:
    return sum(next(part.parameters(recurse=False), None) is not None for part in module.modules())
