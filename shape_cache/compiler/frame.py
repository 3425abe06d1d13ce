"""The arguments of a traced call, and how Dynamo's sources map back to their names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

REJECTED = object()  # the result of a call that the guards turned away
Runner = Callable[[Sequence[Any]], Sequence[Any]]  # a program with its operations: from inputs to outputs


@dataclass
class Frame:
    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: dict[str, Tensor]  # by leaf name
    names: dict[tuple[str, Any], str]  # ("args", 0) or ("kwargs", "x") -> the argument's name
    sizes: dict[str, int]  # as in `Shapes`
    is_piece: bool = False

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def locals(self) -> dict[str, Any]:
        return {"block": self.block, "args": self.args, "kwargs": self.kwargs}

    def argument(self, name: str | None) -> Any:
        places = (place for place, other in self.names.items() if other == name)
        return next((getattr(self, kind)[key] for kind, key in places), None)

    def name_of(self, source: Any) -> str | None:
        """The dotted name of what a Dynamo source points at: `vec.0.shift`, `block.scale`; None for a global."""
        path: list[Any] = []
        while hasattr(source, "base"):
            key = getattr(source, "member", getattr(source, "index", None))
            if key is not None:
                path.insert(0, key)
            elif "NNModule" not in type(source).__name__:  # those only annotate their base
                path.insert(0, type(source).__name__.replace("ClosureSource", "__closure__"))
            source = source.base
        root = getattr(source, "local_name", None)
        if root in ("args", "kwargs") and path:
            root = self.names.get((root, path.pop(0)))
        elif root != "block":
            return None
        return root and ".".join(map(str, (root, *path)))
