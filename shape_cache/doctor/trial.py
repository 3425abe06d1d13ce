"""The doctor's proof that this machine can build: one tiny kernel, the way that a bucket's are built."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..blocks.call import Call
from ..blocks.host import Host
from ..compiler import Trace
from ..errors import summary
from ..settings import Settings


class _Tiny(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x + x


def trial_failure(device: torch.device) -> str | None:
    try:
        block, x = _Tiny(), torch.arange(8.0, device=device)
        call, trace = Call(Host(), block, block.forward, (x,), {}), Trace(Settings(dynamic=False).policy, None)
        built = trace.record(call.frame(), call.shapes, [], build=True)
        assert built
        result = trace.run(call.frame(), lambda inputs: built.program([*inputs], [], [], None))
        return None if torch.equal(result, block(x)) else "its result is wrong"
    except Exception as error:
        return summary(error)
