"""A UNet's spatial transformer calls up to ten small blocks in a row, with nothing between them: a chain."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from comfy.ldm.modules.attention import BasicTransformerBlock, SpatialTransformer
from torch import nn

from ...shape_cache.blocks import stock
from ...shape_cache.blocks.discovery import RegionPlan
from ...shape_cache.compiler import REJECTED
from ...shape_cache.compiler.modules import child_table, is_class_method, shallow_copy
from ...shape_cache.runtime.chains import Chain, begin_chain, lanes_for
from ...shape_cache.runtime.run import Run

_BLOCKS = "transformer_blocks"
_CLASSES = SpatialTransformer, BasicTransformerBlock
Routed = Callable[[], contextlib.AbstractContextManager[Any]]  # in which each block is intercepted by itself


@functools.lru_cache(maxsize=256)
def stacks(paths: tuple[str, ...]) -> dict[str | None, list[str]]:
    """A region's paths by that of the transformer which may chain them, and the others under None."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(path.rpartition(f".{_BLOCKS}.")[0], []).append(path)
    found: dict[str | None, list[str]] = {None: []}
    for parent, group in groups.items():
        found.setdefault(parent if parent and len(group) > 1 else None, []).extend(group)
    return found


def can_chain(run: Run, plan: RegionPlan, module: nn.Module) -> bool:
    holder = child_table(module).get(_BLOCKS)
    if type(module) is not SpatialTransformer or type(holder) is not nn.ModuleList:
        return False
    first: Any = child_table(holder).get("0")
    return type(first) is BasicTransformerBlock and bool(lanes_for(run, plan, first))


def call_stack(
    run: Run, plan: RegionPlan, routed: Routed, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """ComfyUI's own `forward` runs, on a copy whose blocks are links."""
    is_stock = is_class_method(module, "forward", forward) and all(stock.is_stock(cls, "forward") for cls in _CLASSES)
    if not (is_stock and can_chain(run, plan, module)):
        with routed():
            return forward(*args, **kwargs)
    with contextlib.ExitStack() as undo:
        copy = shallow_copy(module)
        vars(copy)[_BLOCKS] = _Walk(run, plan, child_table(module), routed, undo)
        return SpatialTransformer.forward(copy, *args, **kwargs)


@dataclass(slots=True)
class _Walk:
    """Stands for the list of blocks. It reads that as late as ComfyUI would, since a hook may have changed it."""

    run: Run
    plan: RegionPlan
    children: dict[str, Any]
    routed: Routed | None  # None once it has been entered
    undo: contextlib.ExitStack
    chain: Chain | None = None

    def __len__(self) -> int:
        return len(self.children[_BLOCKS])

    def __iter__(self) -> Iterator[_Link]:
        return (_Link(self, block) for block in self.children[_BLOCKS])

    def __getitem__(self, index: int) -> _Link:
        return _Link(self, self.children[_BLOCKS][index])


@dataclass(slots=True)
class _Link:
    _walk: _Walk
    _block: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        walk = self._walk
        if walk.routed:
            if not walk.chain and (chain := begin_chain(walk.run, walk.plan, walk.children[_BLOCKS], args, kwargs)):
                walk.chain = chain
                walk.undo.callback(chain.end)
            if walk.chain and (result := walk.chain.call(self._block, args, kwargs)) is not REJECTED:
                return result
            walk.undo.enter_context(walk.routed())
            walk.routed = None
        return self._block(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)
