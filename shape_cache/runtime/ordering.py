"""Writes the order for a call's bucket."""

from __future__ import annotations

import torch

from ..blocks.call import Call
from ..builds.producing import Order
from ..cache.region import Region
from ..compiler import unbacked_obstacle
from ..quirks.argument_names import SHARED_BY_BATCH, argument_of
from .run import Run


def order_for(run: Run, region: Region, call: Call) -> Order:
    unbacked, obstacle = [], None
    if run.policy_for(region).unbacked and call.batch is not None and not run.favours(region):
        obstacle = region.state.backed_because or unbacked_obstacle(call.batch)
        unbacked = [] if obstacle else _batched_leaves(region, call)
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


def _batched_leaves(region: Region, call: Call) -> list[str]:
    """The tensors whose first dimension is the batch. Above batch 1 the sizes tell; at 1 it takes a guess."""
    sizes, first = call.shapes.sizes, call.shapes.batch or ""
    leaves = [leaf for leaf in call.tensors if sizes.get(f"{leaf}:0") == call.batch]
    if call.batch != 1:
        return leaves
    for coverage in (bucket.header.coverage for bucket in region.buckets):
        if coverage.unbacked and coverage.example.sizes.get(first, 1) > 1:
            return [leaf for leaf in leaves if leaf in coverage.unbacked or leaf not in coverage.example.tensors]
    return [leaf for leaf in leaves if f"{leaf}:0" == first or argument_of(leaf) not in SHARED_BY_BATCH]
