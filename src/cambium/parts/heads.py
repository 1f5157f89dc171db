"""Classifier heads that grow with the classes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.nets import onednn


def cosine(features: Tensor, rows: Tensor) -> Tensor:
    """(B, D) and (C, D) to (B, C)."""
    return onednn.growing_product(F.normalize(features, dim=-1), F.normalize(rows, dim=-1).T)


@contextmanager
def keeping_rows(head: nn.Module, rows: Tensor | list[int]) -> Iterator[None]:
    """Undoes what weight decay and momentum do to rows that the block's loss does not train."""
    kept = [(tensor, tensor.detach()[rows]) for tensor in head.parameters() if tensor.ndim]
    yield
    with torch.no_grad():
        for tensor, values in kept:
            tensor[rows] = values


def uniform_weights(weight: Tensor, bias: Tensor) -> None:
    bound = math.sqrt(3 / weight.shape[1])
    weight.uniform_(-bound, bound)


def normal_weights(weight: Tensor, bias: Tensor) -> None:
    """As timm starts a ViT's head."""
    weight.normal_(std=0.02)


def torch_default(weight: Tensor, bias: Tensor) -> None:
    """As `nn.Linear` starts."""
    bound = weight.shape[1] ** -0.5
    weight.uniform_(-bound, bound)
    bias.uniform_(-bound, bound)


class LinearHead(nn.Module):
    """By default new weights are uniform in ±√(3 / width) and new biases zero."""

    def __init__(
        self,
        width: int,
        classes: int = 0,
        initialise: Callable[[Tensor, Tensor], None] = uniform_weights,
    ) -> None:
        super().__init__()
        self.initialise = initialise
        self.weight = nn.Parameter(torch.empty(0, width))
        self.bias = nn.Parameter(torch.empty(0))
        self.grow(classes)

    def grow(self, classes: int, width: int | None = None) -> None:
        """The old weights become the top left block. The whole head is then trainable."""
        old_classes, old_width = self.weight.shape
        weight, bias = torch.zeros(classes, width or old_width), torch.zeros(classes)
        self.initialise(weight, bias)
        weight[:old_classes, :old_width] = self.weight.detach()
        bias[:old_classes] = self.bias.detach()
        self.weight, self.bias = (nn.Parameter(t.to(self.weight.device)) for t in (weight, bias))

    @torch.no_grad()
    def align(self, known: int, factor: float = 1.0) -> None:
        """Scales the new rows to the old rows' mean norm, times `factor` (Zhao et al., 2020)."""
        norms = self.weight.norm(dim=1)
        self.weight[known:] *= factor * norms[:known].mean() / norms[known:].mean()

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class CorrectedHead(LinearHead):
    """Its logits are scaled and shifted class by class, by values that training leaves alone."""

    scale: Tensor
    shift: Tensor

    def grow(self, classes: int, width: int | None = None) -> None:
        super().grow(classes, width)
        for name, neutral in (("scale", 1), ("shift", 0)):
            old = getattr(self, name, torch.empty(0))
            self.register_buffer(name, F.pad(old, (0, classes - len(old)), value=neutral))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * super().forward(features) + self.shift


class CosineHead(nn.Module):
    """z_c = σ cos(w_c, f), with one σ that starts at `scale`, and is trained unless `fixed`."""

    def __init__(
        self,
        width: int,
        classes: int = 0,
        scale: float = 1.0,
        fixed: bool = False,
        initialise: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        super().__init__()
        self.initialise = initialise
        self.weight = nn.Parameter(torch.empty(0, width))
        self.scale = nn.Parameter(torch.tensor(scale), requires_grad=not fixed)
        self.grow(classes)

    def grow(self, classes: int) -> None:
        old_classes, width = self.weight.shape
        rows = torch.empty(classes - old_classes, width).uniform_(-(width**-0.5), width**-0.5)
        if self.initialise:
            self.initialise(rows, torch.empty(0))
        self.weight = nn.Parameter(torch.cat([self.weight.detach(), rows.to(self.weight)]))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosine(features, self.weight)
