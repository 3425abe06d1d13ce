"""Everything that is warm for one model hash and policy. It holds no module and no weight."""

from __future__ import annotations

from typing import Any

from .bucket import Header, Key
from .discovery import Plan, RegionPlan
from .environment import Ambient
from .host import Host
from .region import Region
from .settings import Policy
from .store import FORMAT, Store


class ModelCache:
    def __init__(self, plan: Plan, policy: Policy, host: Host, store: Store) -> None:
        self.plan, self.policy, self.host, self.store = plan, policy, host, store
        self.labels: set[str] = set()  # file names seen with this hash
        self.unusable: dict[str, str] = {}  # by id: why an intact bucket is not restored again
        self._regions: dict[tuple[str, Ambient], Region] = {}
        self._install_keys: dict[Ambient, Key] = {}

    def install_key(self, ambient: Ambient) -> Key:
        """The part of the key that all regions share and that no job changes."""
        if ambient not in self._install_keys:
            self._install_keys[ambient] = {
                "format": str(FORMAT),
                "model": self.plan.model_hash,
                **self.policy.ingredients(),
                **ambient.machine(),
                **self.host.packages(),
                "the blocks' code": self.plan.code_hash,
            }
        return self._install_keys[ambient]

    def region(self, plan: RegionPlan, ambient: Ambient) -> Region:
        region = self._regions.get((plan.id, ambient))
        if region is None:
            key = {**self.install_key(ambient), "region": plan.id, **ambient.state()}
            region = self._regions.setdefault((plan.id, ambient), Region(plan.name, key))
        return region

    def live_headers(self) -> list[Header]:
        return [bucket.header for region in list(self._regions.values()) for bucket in region.buckets if bucket.program]

    def describe(self) -> dict[str, Any]:
        return {
            "model_hash": self.plan.model_hash,
            "architecture": self.plan.model_name,
            "labels": sorted(self.labels.copy()),
            "policy": vars(self.policy).copy(),
            "regions": [{"name": plan.name, "blocks": len(plan.paths)} for plan in self.plan.regions],
            "buckets": [
                {
                    "id": bucket.header.id,
                    "region": region.name,
                    "live": bucket.program is not None,
                    "verified": bool(bucket.verified),
                    "hits": bucket.hits,
                    "build_seconds": bucket.header.build_seconds,
                    "traced_at": bucket.header.coverage.example.sizes.copy(),
                }
                for region in list(self._regions.values())
                for bucket in region.buckets
            ],
        }
