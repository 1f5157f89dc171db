"""Domains that are made from one dataset, by permuting its pixels or rotating its images."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Change = Callable[[Tensor], Tensor]
"""A function of square images, uint8 (B, H, W, C)."""


def permutation(side: int, rng: np.random.Generator) -> Change:
    """Return a change that moves the pixels of every image in the same random way."""
    order = rng.permutation(side * side)

    def change(pixels: Tensor) -> Tensor:
        return torch.from_numpy(pixels.flatten(1, 2).numpy().take(order, 1)).view(pixels.shape)

    return change


def rotation(degrees: float) -> Change:
    """Return a bilinear, anticlockwise rotation about the centre, which fills with black."""
    angle = math.radians(degrees)
    cosine, sine = math.cos(angle), math.sin(angle)
    matrix = torch.tensor([[[cosine, -sine, 0], [sine, cosine, 0]]])

    def change(pixels: Tensor) -> Tensor:
        planes = pixels.permute(0, 3, 1, 2).flatten(0, 1)[None].float()
        grid = F.affine_grid(matrix, list(planes.shape), align_corners=False)
        turned = F.grid_sample(planes, grid, align_corners=False).round_().byte()
        return turned[0].unflatten(0, (len(pixels), -1)).permute(0, 2, 3, 1).contiguous()

    return change
