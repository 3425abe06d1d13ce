"""Writes the order for a call's bucket."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..blocks.arguments import Arguments
from ..blocks.call import Call
from ..blocks.probing import observe
from ..buckets.coverage import Batched
from ..builds.producing import Order
from ..cache.region import Region
from ..compiler import unbacked_obstacle
from .run import Run

# The call of a block whose pieces or parts are running.
enclosing: ContextVar[tuple[nn.Module, Any, dict[str, Any]] | None] = ContextVar("enclosing", default=None)


def order_for(run: Run, region: Region, call: Call) -> Order:
    unbacked, obstacle = [], None
    if run.policy_for(region).unbacked and call.batch is not None and not run.favours(region):
        obstacle = region.state.backed_because or unbacked_obstacle(call.batch)
        unbacked = [] if obstacle else [*map(str, _batched_sizes(run, region, call))]
    return Order(
        key=region.key,
        region_name=region.name,
        process=call.host.process,
        policy=run.policy_for(region),
        ambient=call.ambient,
        inference=torch.is_inference_mode_enabled(),
        shapes=call.shapes,
        scratch=call.scratch(run.settings.scope),
        unbacked=unbacked,
        backed_because=obstacle,
        workload=run.meter.workload if region.is_block else None,
        favourite=run.favours(region),
        is_block=region.is_block,
    )


def observing(run: Run, model: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a whole model, and lets an order find out what follows its batch."""
    step = run.meter.current()
    if step is None or step.observe or run.model.part == "vae":  # which has no table to share, and large tensors
        return forward(*args, **kwargs)
    step.observe = functools.cache(lambda: _observed(run, model, args, kwargs))
    try:
        return forward(*args, **kwargs)
    finally:
        step.observe = None


def _observed(run: Run, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[nn.Module, Any] | None:
    """By block. Each job asks while a build is under way, and other sizes give the same answer."""
    host, known = run.model.host, run.model.observations
    given = Arguments(type(model).forward, args, kwargs, host.options.argument).tensors
    form = tuple((name, *(size == 1 for size in tensor.shape)) for name, tensor in given.items())
    paths = [path for plan in run.model.plan.regions for path in plan.paths if path]
    observation = known.get(form) or (observe(host, model, paths, args, kwargs) if paths else None)
    if observation and len(observation) == len(paths):  # else a full device may have cut it short
        known[form] = observation
    return None if observation is None else {model.get_submodule(path): it for path, it in observation.items()}


def _batched_sizes(run: Run, region: Region, call: Call) -> list[Batched]:
    """Above batch 1 the sizes tell. At 1, a batch looks like a dimension that is broadcast over it."""
    step = run.meter.current()
    observation = step.observe() if step and step.observe and region.is_block else None
    block, args, kwargs = enclosing.get() or (call.block, call.args, call.given_kwargs)
    if observation is None or block not in observation:
        return _guessed(region, call, is_of_batch_1=observation is not None)
    outer = Call(call.host, block, block.forward, args, kwargs).tensors
    known = {id(outer[leaf]): factors for leaf, factors in observation[block].items() if leaf in outer}
    sizes = []
    for leaf, tensor in call.tensors.items():
        # What a block has computed for its pieces is taken to have the batch where it is 1.
        factors = known.get(id(tensor), {0: 1} if tensor.shape[:1] == (1,) else {})
        sizes += [Batched(leaf, at, factor) for at, factor in factors.items() if tensor.shape[at : at + 1] == (factor,)]
    plain = [size for size in sizes if size.factor == 1]
    if not plain:
        return _guessed(region, call, is_of_batch_1=True) if call.batch != 1 else []
    # A larger multiple is frames or tokens folded into the batch, and is a symbol like any other size.
    is_tied = plain[0].leaf == next(iter(call.tensors))
    return plain + [size for size in sizes if is_tied and size[1:] == (0, 2)]


def _guessed(region: Region, call: Call, *, is_of_batch_1: bool) -> list[Batched]:
    sizes, first = call.shapes.sizes, call.shapes.batch or ""
    leaves = [leaf for leaf in call.tensors if sizes.get(f"{leaf}:0") == call.batch]
    if call.batch != 1:
        is_tokens = is_of_batch_1 and len(call.shapes.shape(first.removesuffix(":0"))) <= 2
        return [] if is_tokens else [*map(Batched, leaves)]
    for coverage in (bucket.header.coverage for bucket in region.buckets):
        if coverage.unbacked and coverage.example.sizes.get(first, 1) > 1:
            leaves = [leaf for leaf in leaves if leaf in coverage.unbacked or leaf not in coverage.example.tensors]
            break
    return [*map(Batched, leaves)]
