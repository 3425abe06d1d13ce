"""One call's wish for a bucket, and what becomes of the answer."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..buckets.header import Header, install_of
from ..cache.ledger import Batch, Delivery
from ..cache.model import ModelCache
from ..cache.region import Region
from ..compiler import Binding
from ..compiler.environment import Ambient
from ..compiler.packages import package_changes
from ..errors import Miss, Obstructed, summary
from .admitting import admit
from .decision import Situation, Where, decide
from .producing import Order, Product, produce
from .sketch import Sketch

log = logging.getLogger("shape_cache")


@dataclass(eq=False)
class Request:
    model: ModelCache
    region: Region
    batch: Batch
    order: Order
    sketch: Sketch
    signature: Hashable
    circumstances: Hashable
    began: int  # its run's tick in the model's ledger
    missed: frozenset[str]  # the buckets that the real call had, and could not use
    max_graphs: int
    refusals: int = 0  # how often the device had no room for it

    @property
    def is_void(self) -> bool:
        """The model's builds have been removed since."""
        return not self.model.has(self.region)

    @property
    def needed_bytes(self) -> int:
        """A context, and the block's tensors with room for what it makes of them."""
        return 2**31 + self.sketch.bytes + 16 * self.sketch.argument_bytes

    def is_needless(self) -> bool:
        """Equal requests merge here, and so do unequal ones that one bucket turns out to serve."""
        if self.is_void or self.region.name in self.batch.failed:
            return True
        bindings = [delivery.binding for delivery in self.answers() if delivery.binding]
        built = (bucket for bucket in self.region.buckets if bucket.program and bucket.header.id not in self.missed)
        bindings += [binding for bucket in built if self._is_covered(bucket.header) for binding in bucket.bindings]
        return any(map(self._fits, bindings))

    def answers(self) -> list[Delivery]:
        """The buckets that have come since its run began, and cover its sizes."""
        return [delivery for delivery in self.model.ledger.unseen(self.began) if self._is_covered(delivery.header)]

    def situation(self, has_idle_time: bool) -> Situation:
        return Situation(
            failed_trace=self.region.state.failed_trace(self),
            is_over_limit=sum(it.key == self.order.key and not it.favourite for it in self._stored())
            >= self.max_graphs,
            has_idle_time=has_idle_time,
            no_worker_because=self.sketch.obstacle,
        )

    def take(self, product: Product) -> bool:
        """Admits it, unless its bucket is not what this process would have traced."""
        if header := product.header:
            binding = next(iter(Binding.all_in(product.blobs)), None)
            if package_changes(header) or (binding and not self._fits(binding)):
                return False
            if header.id in self.missed:
                self.leave_to_job("a build without the real call does not serve it")
                return True
            if self.is_void:
                return True
            self.model.ledger.deliver(self.batch, Delivery(header, binding))
            log.info("Shape Cache has built %s in the background.", self.region.name)
        if problem := admit(self.model, self.region, product):
            self.batch.note(problem)
        if product.failure:
            self.batch.fail(f"{self.region.name} cannot be built: {product.failure}")
        return True

    def settle_here(self) -> None:
        """In a process that runs no job. A failure is kept on the region, where the next run finds it."""
        region, order = self.region, self.order
        known = {header.graph for header in self._stored() if self._is_covered(header) and header.id not in self.missed}
        with order.ambient.entered(order.inference):
            if Ambient.now(order.ambient.device) != order.ambient:
                return self.leave_to_job("torch's settings are others while the job runs")
            if any(trace.accepts(self.sketch.frame()) for trace in region.traces if trace.digest in known):
                return
            failed = region.state.failed_build(order.shapes, self.sketch.frame)
        decision = decide(region.state, replace(self.situation(True), failed_build=failed))
        if decision.where not in (Where.WORKER, Where.IDLE):
            self.batch.is_unmet = True
            return
        try:
            product = produce(order, self.sketch.frame, known=known)
        except Miss as miss:
            if self.sketch.has_gaps and not isinstance(miss, Obstructed):  # which may be the cause
                return self.leave_to_job(str(miss))
            region.state.add_failed_trace(self, miss)
            if isinstance(miss, Obstructed):
                self.batch.failed.add(region.name)  # so its run does not count, and freeze lets the pieces be built
                return self.batch.fail(f"{region.name} is built in pieces from the next job on: {summary(miss)}")
            return self.batch.fail(f"{region.name} cannot be built: {summary(miss)}")
        if not self.take(product):
            self.leave_to_job("what it reads changes while it is built")

    def leave_to_job(self, why: str) -> None:
        """Its run does not count, or freeze would forbid that build."""
        if not self.region.state.in_job_because:
            self.model.leave_build(self.region, why)
        self.batch.failed.add(self.region.name)
        self.batch.fail(f"{self.region.name} is left to the next job to build: {why}")

    def _fits(self, binding: Binding) -> bool:
        return binding.accepts(self.sketch.outline())

    def _is_covered(self, header: Header) -> bool:
        return header.key == self.order.key and header.coverage.covers(self.order.shapes)

    def _stored(self) -> list[Header]:
        return self.model.listing(install_of(self.order.key)).headers
