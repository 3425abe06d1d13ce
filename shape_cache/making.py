"""Makes a bucket from an order and a frame. The same code runs in a job, in a worker and in an idle server."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from .bucket import Header, Key
from .compiler import Binding, Built, Frame, Program, Trace
from .coverage import Shapes
from .environment import Ambient
from .errors import Miss
from .host import Host
from .packages import fingerprint
from .settings import Policy
from .store import Blobs
from .workload import Workload


@dataclass(frozen=True)
class Order:
    """All that a build needs, but for the block and its arguments."""

    key: Key
    region_name: str
    host: Host
    policy: Policy
    ambient: Ambient
    shapes: Shapes
    scratch: str | None
    unbacked: list[str]  # the leaves to try with an unbacked batch
    backed_because: str | None
    workload: Workload | None
    favourite: bool
    is_block: bool

    def backed(self, failure: str) -> Order:
        return replace(self, unbacked=[], backed_because=f"with an unbacked one {failure}")


@dataclass
class Made:
    order: Order  # as it was carried out
    trace: Trace
    built: Built | None  # None where no build was asked for, or `trace.failure` says why
    seconds: float

    def header(self) -> Header:
        assert self.built
        order, trace = self.order, self.trace
        return Header(
            *(order.key, order.region_name, trace.digest, self.built.coverage, trace.steps, round(self.seconds, 2)),
            *(order.backed_because, order.workload, order.favourite),
            packages={name: fingerprint(name) for name in trace.packages},
        )

    def blobs(self) -> Blobs:
        assert self.built
        return blobs_of(self.built.program, self.trace.binding)


def policy_for(policy: Policy, favourite: bool) -> Policy:
    exact = {"dynamic": False, "unbacked": False, "duck_shape": False, "size_oblivious": False}
    return replace(policy, mode="max-autotune", **exact) if favourite else policy  # type: ignore[arg-type]


def blobs_of(program: Program, binding: Binding | None) -> Blobs:
    return binding.added_to(program.blobs()) if binding else program.blobs()


def make(order: Order, frame: Callable[[], Frame], *, build: bool = True) -> Made:
    """Traces with an unbacked batch where the order has one, and else, or if that fails, with a backed one.

    Raises Miss if the block cannot be traced.
    """
    start = time.perf_counter()

    def attempt(order: Order) -> Made:
        policy, tuning = policy_for(order.policy, order.favourite), order.host.tuning(order.ambient.device)
        trace = Trace(policy, order.scratch, tuning=tuning, is_block=order.is_block)
        built = trace.record(frame(), order.shapes, order.unbacked, build=build)
        return Made(order, trace, built, time.perf_counter() - start)

    if not order.unbacked:
        return attempt(order)
    try:
        made = attempt(order)
        failure = made.trace.failure
    except Miss as miss:
        failure = str(miss)
    return made if failure is None else attempt(order.backed(failure))
