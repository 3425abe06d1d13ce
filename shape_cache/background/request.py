"""One call's wish for a bucket, and what becomes of the answer."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from ..bucket import Header, install_of
from ..compiler import Binding
from ..environment import Ambient
from ..errors import Miss, summary
from ..making import Order, make
from ..model import ModelCache
from ..packages import package_changes
from ..region import Region
from .ledger import Batch, Delivery
from .sketch import Sketch
from .work import Product, produce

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
        if self.is_void or self.region.trace_failure(self) or self.region.in_job_because:
            return True
        bindings = [delivery.binding for delivery in self.answers() if delivery.binding]
        built = (bucket for bucket in self.region.buckets if bucket.program and bucket.header.id not in self.missed)
        bindings += [binding for bucket in built if self._is_covered(bucket.header) for binding in bucket.bindings]
        return any(map(self._fits, bindings))

    def answers(self) -> list[Delivery]:
        """The buckets that have come since its run began, and cover its sizes."""
        return [delivery for delivery in self.model.ledger.unseen(self.began) if self._is_covered(delivery.header)]

    def is_over_limit(self) -> bool:
        return (
            sum(header.key == self.order.key and not header.favourite for header in self._stored()) >= self.max_graphs
        )

    def take(self, product: Product) -> bool:
        """Stores the bucket, unless it is not what this process would have traced."""
        binding = next(iter(Binding.all_in(product.blobs)), None)
        if package_changes(product.header) or (binding and not self._fits(binding)):
            return False
        if product.header.id in self.missed:
            self.leave_to_job("a build without the real call gave a bucket that does not serve it")
        elif not self.is_void:
            self.model.ledger.deliver(self.batch, Delivery(product.header, binding))
            if problem := self.model.keep(product.header, product.blobs):
                self.batch.note(problem)
            log.info("Shape Cache has built %s in the background.", self.region.name)
        return True

    def leave_to_job(self, why: str) -> None:
        """Its run does not count, or freeze would forbid that build."""
        self.model.leave_build(self.region, why)
        self.batch.failed.add(self.region.name)
        self.batch.fail(f"{self.region.name} is left to the next job to build: {why}")

    def settle_here(self) -> None:
        """In a process that runs no job. A failure is kept on the region, where the next run finds it."""
        region, order = self.region, self.order
        graphs = {
            header.graph for header in self._stored() if self._is_covered(header) and header.id not in self.missed
        }
        with order.ambient.entered(self.sketch.inference):
            if Ambient.now(order.ambient.device) != order.ambient:
                return self.leave_to_job("torch's settings are others while the job runs")
            known = (trace for trace in region.traces if trace.failure or trace.digest in graphs)
            if any(trace.accepts(self.sketch.frame()) for trace in known):
                return
            try:
                made, product = make(order, self.sketch.frame, build=False) if graphs else None, None
                if made is None or made.trace.digest not in graphs:
                    if self.is_over_limit():
                        return
                    made, product = produce(order, self.sketch)
            except Miss as miss:
                if self.sketch.has_gaps:  # which may be the cause
                    return self.leave_to_job(str(miss))
                region.remember_trace_failure(self, str(miss))
                self.batch.fail(f"{region.name} cannot be built: {summary(miss)}")
                return
        with region.lock:
            region.traces = [*region.traces, made.trace]
        if made.trace.failure:
            self.batch.fail(f"{region.name} cannot be built: {made.trace.failure}")
        elif product and not self.take(product):
            self.leave_to_job("what it reads changes while it is built")

    def _fits(self, binding: Binding) -> bool:
        return binding.accepts(self.sketch.outline())

    def _is_covered(self, header: Header) -> bool:
        return header.key == self.order.key and header.coverage.covers(self.order.shapes)

    def _stored(self) -> list[Header]:
        return self.model.listing(install_of(self.order.key)).headers
