"""Runs a block's call the way that its pace asks for: compiled, eagerly because that is faster, or timed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from ..blocks.call import Call
from ..blocks.discovery import RegionPlan
from ..cache.region import Bucket, Region
from ..errors import Miss
from ..reporting.meter import ModelCall
from ..timing.gains import Gain
from ..timing.pacing import Pace, Verdict, place_of
from ..timing.stopwatch import Stopwatch
from ..util.digest import digest
from .ordering import enclosing
from .quick_way import watch_ahead
from .run import Run

IN_PIECES = " in pieces"  # after a region's id, for the pace of its blocks that are


def note_served(run: Run, region: Region, bucket: Bucket, call: Call) -> None:
    """From now on, calls like this one have a pace."""
    step = run.meter.current()
    if step is None or not region.is_block or not run.model.store.config.measure or enclosing.get():
        return
    place = place_of(region.key["region"], call.args, call.given_kwargs)
    known = step.case.paces.get(place)
    if known not in run.meter.named_paces or bucket.header.favourite:  # an earlier job may have had fewer buckets
        elements = max(tensor.numel() for tensor in call.tensors.values()) or 1
        layers = sorted({_kind(layer) for layer in call.twin.layers.values()})
        name = digest(
            [bucket.header.id, step.kind.half, elements.bit_length(), layers, bool(run.setbacks.not_unpacked)]
        )
        _name_pace(run, step, place, name, elements)


def note_served_in_pieces(
    run: Run, step: ModelCall, plan: RegionPlan, block: nn.Module, reason: str, args: Any, kwargs: dict[str, Any]
) -> None:
    """The same. Pieces take more Python than one graph, and so may lose where that would win."""
    place = place_of(plan.id + IN_PIECES, args, kwargs)
    known = step.case.paces.get(place)
    if run.model.store.config.measure and known not in run.meter.named_paces:
        call, host = Call(run.model.host, block, block.forward, args, kwargs), run.model.host
        elements = max((tensor.numel() for tensor in call.tensors.values()), default=0) or 1
        layers = sorted({_kind(part) for part in block.modules() if host.layers.manages(part)})
        name = digest([run.region(plan, call).key, reason, step.kind.half, elements.bit_length(), layers])
        _name_pace(run, step, place, name, elements)


def _name_pace(run: Run, step: ModelCall, place: Hashable, name: str, elements: int) -> None:
    known = step.case.paces.get(place)
    if known is None or known.name != name:
        step.case.paces[place] = run.model.paces.pace(name, elements)
    run.meter.named_paces.add(step.case.paces[place])
    run.meter.paced[step.case.paces[place]] += known is None


def is_settled(run: Run, step: ModelCall, pace: Pace) -> bool:
    """Whether such a call uses its bucket, and is not timed."""
    verdict = pace.verdict
    return bool(verdict and not verdict.is_slower) or step.case.needs_compiling or not run.may_choose_eager


def decline(
    run: Run, plan: RegionPlan, block: nn.Module, step: ModelCall, verdict: Verdict, args: Any, kwargs: dict[str, Any]
) -> None:
    """For a call that is slower compiled. Such blocks are small, so the next one like it is only counted."""
    step.was_eager_by_choice = True
    reason = f"it is faster that way on this machine (compiled, it was {Gain(verdict.compiled, verdict.saving)})"
    run.misses.missed(plan.name, Miss(reason))
    run.declined[block, step.case, place_of(plan.id, args, kwargs)] = run.misses.record_of(plan.name, reason)


def paced(
    run: Run,
    plan: RegionPlan,
    block: nn.Module,
    step: ModelCall,
    pace: Pace,
    usual: Callable[[], Any],
    eager: Callable[[], Any],
) -> Any:
    """For a region that has no verdict yet. `usual` uses a bucket if it can."""
    is_quiet = step.is_timed and step.case.calls > 0 and not run.model.ledger.is_waiting  # else a worker is building
    is_compiled = pace.next_is_compiled() if is_quiet else None
    if is_compiled is None:
        return usual()
    if is_compiled:
        watch_ahead(run.lanes.get(plan.id, []), block)
    compiled, waited, watch = step.compiled, step.waited, Stopwatch(step.kind.device)
    if is_compiled:
        result = usual()
    else:
        step.was_eager_by_choice = True
        run.meter.count_timed(step)
        result = eager()
    watch.stop()
    if step.waited == waited and step.compiled == compiled + is_compiled:
        pace.unread.append((is_compiled, watch))
    return result


def _kind(layer: Any) -> str:
    """Each quantisation, offloaded weights and unmerged LoRAs share a bucket with the others, but not its speed."""
    weight = getattr(layer, "weight", None)
    facts = [getattr(weight, name, None) for name in ("dtype", "is_cpu", "tensor_type", "quant_type")]
    return str([type(layer).__qualname__, *facts, bool(getattr(weight, "patches", None))])
