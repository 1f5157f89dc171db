"""Classifier heads that grow with the classes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.nets import onednn


def cosine(features: Tensor, rows: Tensor) -> Tensor:
    """Return the cosine similarity of each feature vector to each row.

    Args:
        features: (B, D).
        rows: (C, D), such as class prototypes.

    Returns:
        (B, C).

    Example:
        ```python
        scores = cosine(inputs["features"], self.prototypes)
        ```
    """
    return onednn.growing_product(F.normalize(features, dim=-1), F.normalize(rows, dim=-1).T)


@contextmanager
def keeping_rows(head: nn.Module, rows: Tensor | list[int]) -> Iterator[None]:
    """Restore some rows of a head after the block, which undoes weight decay and momentum.

    Args:
        head: A module whose parameters have a row for each class.
        rows: The classes to restore, as labels or as a mask.

    Example:
        ```python
        with keeping_rows(self.head, stage.absent):
            trainer.fit(loss, stage.images.augmented())
        ```
    """
    kept = [(tensor, tensor.detach()[rows]) for tensor in head.parameters() if tensor.ndim]
    yield
    with torch.no_grad():
        for tensor, values in kept:
            tensor[rows] = values


def uniform_weights(weight: Tensor, bias: Tensor) -> None:
    """Initialise the weights uniformly in ±√(3 / width)."""
    bound = math.sqrt(3 / weight.shape[1])
    weight.uniform_(-bound, bound)


def normal_weights(weight: Tensor, bias: Tensor) -> None:
    """Initialise the weights as timm does for a ViT's head."""
    weight.normal_(std=0.02)


def torch_default(weight: Tensor, bias: Tensor) -> None:
    """Initialise the weights and the bias as `nn.Linear` does."""
    bound = weight.shape[1] ** -0.5
    weight.uniform_(-bound, bound)
    bias.uniform_(-bound, bound)


class LinearHead(nn.Module):
    """A linear classifier that gains rows as classes arrive.

    Args:
        width: The number of features.
        classes: The number of rows to begin with.
        initialise: Fills a zeroed weight and bias in place. By default the weights are uniform in
            ±√(3 / width), and the biases stay zero.

    Example:
        ```python
        self.head = LinearHead(engine.backbone.width)  # in __init__
        self.head.grow(layout.total)  # in grow
        ```
    """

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
        """Enlarge the head and make it trainable. The old weights become the top left block."""
        old_classes, old_width = self.weight.shape
        weight = torch.zeros(classes, width or old_width)
        bias = torch.zeros(classes)
        self.initialise(weight, bias)
        weight[:old_classes, :old_width] = self.weight.detach()
        bias[:old_classes] = self.bias.detach()
        self.weight, self.bias = (nn.Parameter(t.to(self.weight.device)) for t in (weight, bias))

    @torch.no_grad()
    def align(self, known: int, factor: float = 1.0) -> None:
        """Scale the new rows to the old rows' mean norm, times `factor` (Zhao et al., 2020)."""
        norms = self.weight.norm(dim=1)
        self.weight[known:] *= factor * norms[:known].mean() / norms[known:].mean()

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class CosineHead(nn.Module):
    """A cosine classifier, z_c = σ cos(w_c, f), that gains rows as classes arrive.

    Args:
        width: The number of features.
        classes: The number of rows to begin with.
        scale: The first value of σ.
        fixed: Whether σ is left untrained.
        initialise: Fills new rows in place. By default they are uniform in ±1 / √width.

    Example:
        ```python
        self.head = CosineHead(engine.backbone.width, scale=16.0)  # in __init__
        self.head.grow(layout.total)  # in grow
        ```
    """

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
        """Append rows until there is one for each of `classes`."""
        old_classes, width = self.weight.shape
        rows = torch.empty(classes - old_classes, width).uniform_(-(width**-0.5), width**-0.5)
        if self.initialise:
            self.initialise(rows, torch.empty(0))
        self.weight = nn.Parameter(torch.cat([self.weight.detach(), rows.to(self.weight)]))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosine(features, self.weight)
