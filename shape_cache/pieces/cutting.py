"""From what obstructs a block to the cuts in one of its functions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection
from types import FunctionType

from torch import nn

from ..blocks.architecture import parts
from ..blocks.discovery import is_single_layer
from ..blocks.host import Layers
from ..blocks.patches import texts_of, texts_of_class
from ..blocks.stand_ins import FUSED, layer_kind
from ..compiler.modules import children
from ..errors import Obstacles
from .flow import flow_of
from .piece import attributes_reached
from .script import WORTH_A_PIECE, Cuts, Script, script_of


def foreign_attributes(block: nn.Module, obstacles: Obstacles, layers: Layers) -> frozenset[str]:
    """The block's parts and methods in which foreign code runs."""
    found = {"forward", *(path.partition(".")[0] for path in obstacles.paths | obstacles.swapped)}
    for name, child in children(block) if obstacles.patches else ():
        classes: set[type] = {type(part) for _, part in parts(child, layers) if not layers.manages(part)}
        if any(obstacles.patches & texts_of_class(cls) for cls in classes):
            found.add(name)
    cls, direct = type(block), set(found)
    for name in {name for base in cls.__mro__ if not base.__module__.startswith("torch.") for name in vars(base)}:
        if isinstance(method := inspect.getattr_static(cls, name), FunctionType):
            reached = attributes_reached(cls, [name])
            if reached is None or reached & direct or obstacles.patches & texts_of([method]):
                found.add(name)
    return frozenset(found)


def script_for(
    function: object,
    place: int,
    block: nn.Module,
    foreign: frozenset[str],
    variables: Collection[str],
    obstacles: Obstacles,
    layers: Layers,
) -> Script | None:
    """For a function that gets the block as its argument at `place`, and foreign code in these `variables`."""
    flow = flow_of(function)
    if flow is None or place >= len(flow.positional) or flow.positional[place] in flow.reassigned:
        return None
    if getattr(sys.modules.get(flow.scope.get("__name__", "")), "__dict__", None) is not flow.scope:
        return None
    assert isinstance(function, FunctionType)
    called = {name: flow.scope.get(name) for name in function.__code__.co_names} if obstacles.patches else {}
    helpers = {name: it for name, it in called.items() if isinstance(it, FunctionType)}
    names = {*variables, *(name for name, helper in helpers.items() if obstacles.patches & texts_of([helper]))}
    work = tuple((name, _work(child, layers)) for name, child in children(block))
    return script_of(flow, Cuts(flow.positional[place], foreign, frozenset(names), obstacles.places, work))


def _work(layer: nn.Module, layers: Layers) -> int:
    """A norm or an activation can be fused, and a product cannot."""
    if not is_single_layer(layer, layers):
        return WORTH_A_PIECE
    if layers.manages(layer):
        return int(layer_kind(layer) in FUSED)
    return int(not isinstance(layer, (nn.Identity, nn.Dropout)))
