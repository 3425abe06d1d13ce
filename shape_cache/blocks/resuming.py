"""Finishes a block whose bucket has failed half-way, without running any patch a second time.

The twin runs as plain Python. Where it calls out, it gets what a patch has already given, or else a live result, which
no longer has to keep a promise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compiler import Operation, Site
from ..compiler.opaque import ATTENTION, UNBIASED, WEIGHTS
from .call import Call
from .host import Host
from .host.options import Visit
from .promises import BrokenPromise
from .stash import stashed

# Kept on the device for one call, which is well inside what hosts leave free. The rest goes to main memory.
DEVICE_BYTES = 256 * 2**20


def patched_layers(host: Host, owners: Sequence[Any]) -> list[int]:
    """The numbers of the sites at which foreign code runs in a layer."""
    return [number for number, owner in enumerate(owners) if owner is not None and host.layers.has_effects(owner)]


def patched_attention(host: Host, sites: Sequence[Site], options: Any) -> list[int]:
    return (
        [site.number for site in sites if site.kind == ATTENTION] if host.options.has_attention_patches(options) else []
    )


class Journal:
    """What the patches in one call of a block have given."""

    def __init__(self, sites: Sequence[Site], *, is_new: bool = False) -> None:
        """At a size that `is_new` any kernel may fail, so all results are kept to the end, in main memory."""
        self._sites, self._is_new, self._room = sites, is_new, 0 if is_new else DEVICE_BYTES
        # By target and by which call of it this is; with the input, if that has changed.
        self.results: dict[tuple[str, int], tuple[Any, Tensor | None]] = {}
        self.state: dict[str, Any] = {}  # of the visit

    def watching(self, operations: Sequence[Operation], layers: list[int], attention: list[int]) -> list[Operation]:
        """Without patched `layers`, nothing is held past the last attention, so the feed-forward has all its room."""
        is_brief = not (layers or self._is_new)

        def watched(site: Site, operation: Operation) -> Operation:
            def run(owner: Any, input: Any, shape: tuple[int, ...]) -> Any:
                result = operation(owner, input, shape)
                if not is_brief:
                    self._enter(site, self._kept(site, result), None)
                elif site.number == attention[-1]:
                    self.results.clear()
                else:
                    self._enter(site, result, None)
                return result

            return run

        changed = list(operations)
        for number in (*layers, *attention):
            changed[number] = watched(self._sites[number], operations[number])
        return changed

    def add_failure(self, error: BaseException, visit: Visit | None) -> None:
        self.state = visit.state if visit else {}
        if isinstance(error, BrokenPromise):
            self._enter(error.site, error.result, error.changed_input)

    def _kept(self, site: Site, result: Any) -> Any:
        if site.kind == WEIGHTS:
            return result
        if site.kind == UNBIASED:
            result = result[0] + result[1][:, None, None]
        self._room -= result.nbytes
        if self._room < 0:
            return stashed(result)
        return result if site.kind == ATTENTION else result.clone()  # a kernel may overwrite a layer's

    def _enter(self, site: Site, result: Any, changed_input: Tensor | None) -> None:
        alike = [other.number for other in self._sites if other.target == site.target]
        if len(alike) == 1 or site.kind == ATTENTION:  # a program may call one layer in another order than the block
            self.results[site.target, alike.index(site.number)] = result, changed_input

    def resume(self, call: Call, overwritten: Sequence[str]) -> Any:
        frame, visit = call.frame(), call.visit()
        visit.state = self.state
        with _Answering(self, call, visit):
            result = frame.block.forward(*frame.args, **frame.kwargs)
        return call.result_from(frame, result, overwritten)


class _Answering(TorchFunctionMode):
    def __init__(self, journal: Journal, call: Call, visit: Visit) -> None:
        self._results, self._call, self._visit = journal.results, call, visit
        self._calls: Counter[str] = Counter()

    def _known(self, target: str) -> tuple[Any, Tensor | None] | None:
        self._calls[target] += 1
        return self._results.pop((target, self._calls[target] - 1), None)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, visit = self._call, self._visit
        if func is torch.ops.shape_cache.weights.default:
            target, count, _, dtype, device = args
            site = Site(WEIGHTS, target, dtype, None, device, count)
            known = self._known(target)
            weights = known[0] if known else call.host.layers.weights(call.twin.layers[target], site)
            return [weight.to(device, dtype) for weight in weights]
        if func is not torch.ops.shape_cache.opaque.default:
            return func(*args, **(kwargs or {}))
        tensors, kind, target, _, dtype, _ = args
        if known := self._known(target):
            result, changed_input = known[0].to(tensors[0].device), known[1]
            if changed_input is not None:
                tensors[0].copy_(changed_input)
        elif kind == ATTENTION:
            attend = call.host.options.attention(Site(kind, target, dtype), call.block, call.options)
            result = attend(visit, list(tensors))
        else:
            result = call.twin.layers[target](*tensors)
        visit.attention_calls += kind == ATTENTION
        return result
