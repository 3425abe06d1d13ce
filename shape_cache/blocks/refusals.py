"""The calls that no bucket may serve."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..compiler.modules import has_global_hooks
from ..errors import Miss
from ..quirks.argument_names import argument_of
from .call import Call
from .dense import is_too_broadcast
from .patches import Finding, described, is_closure, refuse


def check_call(call: Call, scope: str) -> None:
    """Raises Miss."""
    call.host.options.check(call.block, call.forward, call, scope)
    closures = {argument_of(name): leaf for name, leaf in call.leaves.items() if is_closure(leaf)}
    refuse([Finding.of(described(name, [function]), arguments=name) for name, function in closures.items()])
    if has_global_hooks():
        raise Miss("a patch runs inside it (a hook on all modules)")
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in call.block.modules()):
        raise Miss("it draws random numbers for a dropout; put the model in eval mode")
    if not call.tensors:
        raise Miss("it was called without a tensor")
    for name, tensor in call.tensors.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            raise Miss(f"{name} is not a plain dense tensor")
        if is_too_broadcast(tensor):
            raise Miss(f"{name} is broadcast to a size that would be too large to copy")
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*call.tensors.values(), *call.block.parameters())):
        raise Miss("gradients are being recorded; call the model under torch.no_grad() or torch.inference_mode()")
