"""The model of the stores in `engine/store/released`. Its names and code are in their keys, so never change it."""

from torch import nn


class KeptBlock(nn.Module):
    """It has no C++ kernel, which would tie the files to one CPU."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)

    def forward(self, x):
        return self.second(self.first(x))


class Kept(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList([KeptBlock(), KeptBlock()])

    def forward(self, x, context):
        return self.stack[1](self.stack[0](x))
