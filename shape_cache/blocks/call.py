"""One call of a block as a graph sees it: a twin of the block, and a frame of its arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..compiler import Frame
from .architecture import is_piece
from .arguments import Arguments
from .circumstances import circumstances_of
from .dense import standard_alias
from .host import Host
from .host.options import Visit
from .leaves import map_leaves
from .twin import Twin


class Call(Arguments):
    def __init__(
        self, host: Host, block: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any], *, may_fuse: bool = True
    ) -> None:
        """`forward` is what the block would run without Shape Cache."""
        super().__init__(type(block).forward, args, host.options.keywords(kwargs), host.options.argument)
        self.host, self.block, self.forward, self.given_kwargs = host, block, forward, kwargs
        self._may_fuse = may_fuse and host.layers.manages_weights

    def visit(self) -> Visit:
        return Visit(self.block, self.options, self.args, self.kwargs)

    @cached_property
    def circumstances(self) -> Hashable:
        return circumstances_of(self.block, self.forward, self, self.host.layers)

    def eager(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def scratch(self, scope: str) -> str | None:
        """The argument that the graph may store to. A whole model writes its options for its own blocks only."""
        return self.host.options.argument if scope == "whole" else None

    @cached_property
    def twin(self) -> Twin:
        dtype = next((t.dtype for t in self.tensors.values() if t.is_floating_point()), torch.float32)
        twin = Twin(self.block, self.forward, self.host.layers, self.device, dtype, self._may_fuse)
        if twin.fused_norms and twin.has_patched_norm:
            twin = Twin(self.block, self.forward, self.host.layers, self.device, dtype, False)
        return twin

    @cached_property
    def shared_frame(self) -> Frame:
        """For all uses but a new trace."""
        return self.frame()

    def drop_frame(self) -> None:
        """Before the block runs another way, since the frame may hold a copy of an argument."""
        vars(self).pop("shared_frame", None)

    def frame(self) -> Frame:
        """The arguments for a trace. The tensors are new objects, so that marking them leaves no trace."""
        options = self.host.options.traced(self.block, self.options)
        args, kwargs, tensors = self.replaced(lambda _, tensor: standard_alias(tensor), {}, options)
        names: dict[tuple[str, Any], str] = {("args", index): name for index, name in enumerate(self.names)}
        names |= {("kwargs", name): name for name in kwargs}
        return Frame(self.twin.module, args, kwargs, tensors, names, self.shapes.sizes, is_piece(self.block))

    def result_from(self, frame: Frame, result: Any, overwritten: Iterable[str]) -> Any:
        """The block's result and its effect on the caller's tensors, from those on a frame's."""
        for name in overwritten:
            if frame.tensors[name].data_ptr() != self.tensors[name].data_ptr():  # the frame had a copy
                self.tensors[name].copy_(frame.tensors[name])
            elif not self.tensors[name].is_inference():
                torch.autograd.graph.increment_version(self.tensors[name])
        originals = {id(frame.tensors[name]): tensor for name, tensor in self.tensors.items()}
        return map_leaves(result, "", lambda _, leaf: originals.get(id(leaf), leaf))
