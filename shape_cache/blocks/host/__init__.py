"""What the engine asks of a host, in three parts. The base classes are plain PyTorch; a host overrides what differs."""

from __future__ import annotations

from dataclasses import dataclass, field

from .layers import Layers
from .options import Options
from .process import Process

__all__ = ["Host", "Layers", "Options", "Process"]

# Of the graphs that call out to a host. It goes up when the same trace is built into something else, so that each model
# warms up afresh.
_GRAPH_FORM = "2"


@dataclass(frozen=True)
class Host:
    layers: Layers = field(default_factory=Layers)
    options: Options = field(default_factory=Options)
    process: Process = field(default_factory=Process)

    def ingredients(self) -> dict[str, str]:
        """What the host adds to a bucket's key."""
        form = {"Shape Cache's graph form": _GRAPH_FORM} if self.layers.manages_weights else {}
        return form | self.process.ingredients()
