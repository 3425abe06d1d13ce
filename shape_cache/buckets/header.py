"""A bucket's description: what the store keeps beside the kernels, readable without torch."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ..util.digest import digest
from .coverage import Coverage, Shapes
from .trie import Step
from .workload import Workload

Key = dict[str, str]
# The ingredients that a job may change from call to call.
STATE_INGREDIENTS = ("autocast", "default dtype", "matmul precision", "deterministic algorithms")
WEIGHTS_SUFFIX = " weights"  # of the name of a region that unpacks them.


@dataclass(frozen=True)
class Header:
    key: Key  # named ingredients; a bucket serves only calls with an equal key
    region_name: str
    graph: str  # digest of the traced graph
    coverage: Coverage
    steps: list[Step]
    build_seconds: float
    backed_because: str | None = None  # why the batch is backed although the policy says unbacked
    built_for: Workload | None = None
    favourite: bool = False  # tuned for one size, and preferred to the others that cover it
    packages: Key = field(default_factory=dict)  # by name, a fingerprint of each that defines a custom op in the graph

    @cached_property
    def id(self) -> str:
        return digest([self.key, self.graph, asdict(self.coverage), *[self.packages] * bool(self.packages)])

    @property
    def is_block(self) -> bool:
        """Else it unpacks a kind of weight."""
        return self.region_name.partition(" ")[2] != WEIGHTS_SUFFIX.strip()

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Header:
        coverage = data["coverage"]
        return cls(
            **{
                **data,
                "coverage": Coverage(**{**coverage, "example": Shapes(**coverage["example"])}),
                "steps": [Step(*step) for step in data["steps"]],
                "built_for": Workload(**data["built_for"]) if data.get("built_for") else None,
            }
        )


def install_of(key: Key) -> Key:
    """The part of a key that all regions share and that no job changes."""
    return {name: value for name, value in key.items() if name not in ("region", *STATE_INGREDIENTS)}


def key_changes(old: Key, new: Key) -> list[str]:
    return [
        f"{name} changed from {old.get(name, 'unset')} to {new.get(name, 'unset')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
