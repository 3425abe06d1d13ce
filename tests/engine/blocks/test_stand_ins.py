"""A stand-in promises what its layer gives."""

import pytest
import torch
from torch import nn

from shape_cache.blocks.stand_ins import layer_kind
from shape_cache.compiler.modules import weightless_copy


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, dilation=2), (2, 4, 12)),
        (nn.Conv1d(4, 6, 3, padding="same", dilation=2), (4, 9)),
        (nn.Conv2d(4, 6, (3, 1), stride=(2, 3), padding=(1, 2), groups=2), (1, 4, 9, 8)),
        (nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), (1, 4, 7, 8)),
        (nn.Conv3d(4, 6, (1, 2, 3), padding="valid"), (2, 4, 1, 5, 6)),
        (nn.Linear(4, 6), (2, 3, 4)),
        (nn.LayerNorm(4), (2, 3, 4)),
        (nn.GroupNorm(2, 4), (2, 4, 3, 3)),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_shape_and_dtype(layer, shape, autocast):
    x = torch.randn(shape)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert weightless_copy(layer, layer_kind(layer)).result(x) == (list(layer(x).shape), layer(x).dtype)
