"""Makes a bucket from an order and a frame. The same code runs in a job, in a worker and in an idle host."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from ..blocks.host import Process
from ..buckets.coverage import Shapes
from ..buckets.header import Header, Key
from ..buckets.workload import Workload
from ..cache.region import blobs_of
from ..compiler import Frame, Program, Trace
from ..compiler.environment import Ambient
from ..compiler.packages import fingerprint
from ..errors import BuildFailed, Miss, Obstructed
from ..settings import Policy
from ..store import Blobs


@dataclass(frozen=True)
class Order:
    """All that a build needs, but for the block and its arguments."""

    key: Key
    region_name: str
    process: Process
    policy: Policy
    ambient: Ambient
    inference: bool
    shapes: Shapes
    scratch: str | None
    unbacked: list[str]  # the leaves to try with an unbacked batch
    backed_because: str | None
    workload: Workload | None
    favourite: bool
    is_block: bool


@dataclass
class Product:
    """With a `header` it is a bucket. Without, there is only its trace, and perhaps a `failure`."""

    trace: Trace | None
    header: Header | None = None
    program: Program | None = None
    failure: str | None = None
    fell_back: str | None = None  # why it is built once for batch 1, if an unbacked one was tried

    @functools.cached_property
    def blobs(self) -> Blobs:
        assert self.program
        return blobs_of(self.program, self.trace.binding if self.trace else None)

    def portable(self) -> Product:
        """Without what cannot leave this process."""
        product = replace(self, trace=None, program=None)
        product.blobs = self.blobs if self.header else {}
        return product


def policy_for(policy: Policy, favourite: bool) -> Policy:
    exact = {"dynamic": False, "unbacked": False, "duck_shape": False, "size_oblivious": False}
    return replace(policy, mode="max-autotune", **exact) if favourite else policy  # type: ignore[arg-type]


def produce(order: Order, frame: Callable[[], Frame], *, known: Collection[str] = (), build: bool = True) -> Product:
    """Builds nothing for a graph whose digest is `known`. Raises Miss if the block cannot be traced."""
    with order.ambient.entered(order.inference):
        if known or not build:
            traced = _with_either_batch(order, frame, build=False)
            if not build or (traced.trace and traced.trace.digest in known):
                return traced
        return _with_either_batch(order, frame, build=True)


def _with_either_batch(order: Order, frame: Callable[[], Frame], *, build: bool) -> Product:
    """An unbacked one where the order has one, and else, or if that fails, a backed one."""
    start = time.perf_counter()
    if not order.unbacked:
        return _attempt(order, frame(), build, start)
    obstruction = None
    try:
        product = _attempt(order, frame(), build, start)
    except Miss as miss:
        product = Product(None, failure=str(miss))
        obstruction = copy.copy(miss) if isinstance(miss, Obstructed) and order.policy.dynamic else None
    if product.failure is None:
        return product
    why = f"with one build for every batch size, {product.failure}"
    backed = replace(order, unbacked=[], backed_because=why)
    return replace(_attempt(backed, frame(), build, start, obstruction), fell_back=why)


def _attempt(order: Order, frame: Frame, build: bool, start: float, if_fixed: Miss | None = None) -> Product:
    policy, tuning = policy_for(order.policy, order.favourite), order.process.tuning(order.ambient.device)
    trace = Trace(
        policy,
        order.scratch,
        None,
        tuning,
        is_block=order.is_block,
        if_fixed=if_fixed,
        substitutes=order.process.substitute,
    )
    try:
        built = trace.record(frame, order.shapes, order.unbacked, build=build)
    except BuildFailed as failure:
        return Product(trace, failure=str(failure))
    if built is None:
        return Product(trace)
    header = Header(
        *(order.key, order.region_name, trace.digest, built.coverage, trace.steps),
        *(round(time.perf_counter() - start, 2), order.backed_because, order.workload, order.favourite),
        packages={name: fingerprint(name) for name in trace.packages},
    )
    trace.made_for = header.id
    return Product(trace, header, built.program)
