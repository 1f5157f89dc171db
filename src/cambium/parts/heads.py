"""Classifier heads that grow with the classes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def cosine(features: Tensor, rows: Tensor) -> Tensor:
    """(B, D) and (C, D) to (B, C)."""
    return F.normalize(features, dim=-1) @ F.normalize(rows, dim=-1).T


class LinearHead(nn.Module):
    """New weights are uniform in ±√(3 / width) and new biases zero."""

    def __init__(self, width: int, classes: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, width))
        self.bias = nn.Parameter(torch.empty(0))
        self.grow(classes)

    def grow(self, classes: int, width: int | None = None) -> None:
        """The old weights become the top left block."""
        old_classes, old_width = self.weight.shape
        bound = math.sqrt(3 / (width or old_width))
        weight = torch.empty(classes, width or old_width).uniform_(-bound, bound).to(self.weight)
        weight[:old_classes, :old_width] = self.weight.detach()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(F.pad(self.bias.detach(), (0, classes - old_classes)))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)
