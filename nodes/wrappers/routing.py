"""Routes a model's blocks to the engine for the length of one call. Clones share their modules, so nothing stays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ...shape_cache.blocks.discovery import RegionPlan
from ...shape_cache.blocks.interception import routed
from ...shape_cache.blocks.patches import obstruction
from ...shape_cache.blocks.wrappers import Route
from ...shape_cache.compiler.modules import uncompiled_part
from ...shape_cache.errors import Miss
from ...shape_cache.runtime.dispatch import dispatch
from ...shape_cache.runtime.ordering import observing
from ...shape_cache.runtime.run import Run
from ..host.patches import object_patches
from ..quirks import unet_stacks


def intercepted(model: nn.Module, run: Run, patcher: Any = None) -> contextlib.AbstractContextManager[None]:
    has_object_patches = any(key.startswith("diffusion_model.") for key in getattr(patcher, "object_patches", ()))
    routes: dict[nn.Module, Route] = {}
    for plan in run.model.plan.regions:
        of_blocks = functools.partial(_routes_of, model, run, plan, patcher if has_object_patches else None)
        for parent, paths in unet_stacks.stacks(plan.paths).items():
            stack = _part(model, parent) if parent and not has_object_patches else None
            if stack is not None and unet_stacks.can_chain(run, plan, stack):
                later = functools.partial(_routed_later, of_blocks, paths)
                routes[stack] = functools.partial(unet_stacks.call_stack, run, plan, later)
            else:
                routes |= of_blocks(paths)
    routes.setdefault(model, functools.partial(observing, run))
    return routed(routes)


def _routed_later(
    routes_of: Callable[[list[str]], dict[nn.Module, Route]], paths: list[str]
) -> contextlib.AbstractContextManager[None]:
    return routed(routes_of(paths))


def _routes_of(model: nn.Module, run: Run, plan: RegionPlan, patcher: Any, paths: list[str]) -> dict[nn.Module, Route]:
    """`patcher` is given only if it has object patches."""
    routes: dict[nn.Module, Route] = {}
    usual = functools.partial(dispatch, run, plan)
    for path in paths:
        try:
            block = uncompiled_part(model, _names(path))
        except LookupError:  # a patch has taken the block out
            continue
        if block is None:
            run.record.note(
                f"Another pack has compiled {plan.name}, so it was left alone. Remove one of the two nodes."
            )
            continue
        objection: Miss | None = None
        if type(block).__name__ != plan.class_name:
            objection = Miss(f"a patch replaces it with a {type(block).__name__}")
        elif patcher:
            if (key := (id(patcher), path)) not in run.objections:
                run.objections[key] = obstruction(object_patches(patcher, model, path))
            objection = run.objections[key]
        routes[block] = functools.partial(usual, objection=objection) if objection else usual
    return routes


def _part(model: nn.Module, path: str) -> nn.Module | None:
    try:
        return uncompiled_part(model, _names(path))
    except LookupError:
        return None


@functools.lru_cache(maxsize=4096)
def _names(path: str) -> list[str]:
    return path.split(".") if path else []
