"""Where a Compile node stands in its prompt: its id, and the file that its model was loaded from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from torch import nn

from ...shape_cache.runtime.engine import Target
from ...shape_cache.settings import Settings
from ..host import COMFYUI
from ..server.state import engine

_MODEL_FILES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")  # web/graph.js has the same list


@dataclass(frozen=True)
class Origin:
    node_id: str | None
    part: str  # the name of the node's first input: "model", "vae" or "control_net"
    file: str | None = None

    @classmethod
    def in_prompt(cls, prompt: Any, node_id: str | None, part: str) -> Origin:
        """Follows the input `part` back to the loader, since most loaders leave no path on what they load."""
        inputs: dict[str, Any] = {part: [node_id]}
        for _ in range(len(prompt or ())):
            if not isinstance(inputs.get(part), list):
                break
            inputs = prompt.get(inputs[part][0], {}).get("inputs", {})
        files = (value for value in inputs.values() if isinstance(value, str) and value.lower().endswith(_MODEL_FILES))
        return cls(node_id, part, next(files, None))

    def label(self, patcher: Any) -> str | None:
        """The file's name, without its folders."""
        match getattr(patcher, "cached_patcher_init", None):
            case (_, (str(path), *_), *_):  # what the core loaders leave
                return PureWindowsPath(path).name  # which takes either kind of slash
        return PureWindowsPath(self.file).name if self.file else None

    def target(
        self, patcher: Any, module: Callable[[], nn.Module], settings: Settings, earlier: Target | None
    ) -> Target:
        """`module` gives what is to be compiled. `earlier` is the target of a Compile node before this one."""
        model, label = engine.caches.of(patcher.model, module, settings.policy, self.part, COMFYUI), self.label(patcher)
        model.labels.update(filter(None, [label]))
        return Target(model, label, settings, self.node_id, (*earlier.overruled, earlier.node_id) if earlier else ())
