"""Domains: the same classes in other circumstances, read from folders or made from one dataset."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.data.folders import read_folders, split_folders, subfolders, unwrapped
from cambium.data.images import ImageSet
from cambium.data.splits import Splits, for_testing
from cambium.errors import CambiumError, some

SEPARATOR = "/"  # no folder has it in its name

Change = Callable[[Tensor], Tensor]
"""Of square images, uint8 (B, H, W, C)."""


def read_domains(root: Path) -> Splits:
    """Each class is named `domain/class`. Splits may lie above or below the domains."""
    if outer := split_folders(root := unwrapped(root)):
        test = for_testing(outer)
        return Splits(
            read_domains(outer["train"]).train, read_domains(test).train if test else None
        )
    try:
        domains = {folder.name: read_folders(folder) for folder in subfolders(root)}
        if not domains:
            raise CambiumError(f"{root} has no folders with images.")
    except CambiumError as error:
        raise CambiumError(f"{error} Domains are laid out as <domain>/<class>/<image>.") from None
    tests = {name: splits.test for name, splits in domains.items() if splits.test is not None}
    if tests and (lacking := [name for name in domains if name not in tests]):
        raise CambiumError(f"In {root}, some domains have test images, but not {some(lacking)}.")
    trains = {name: splits.train for name, splits in domains.items()}
    return Splits(_joined(trains), _joined(tests) if tests else None)


def _joined(domains: dict[str, ImageSet]) -> ImageSet:
    return ImageSet.from_names(
        [source for images in domains.values() for source in images.sources],
        [
            f"{domain}{SEPARATOR}{images.classes[label]}"
            for domain, images in domains.items()
            for label in images.labels.tolist()
        ],
    )


def permutation(side: int, rng: np.random.Generator) -> Change:
    """Moves the pixels of every image in the same random way."""
    order = rng.permutation(side * side)

    def change(pixels: Tensor) -> Tensor:
        return torch.from_numpy(pixels.flatten(1, 2).numpy().take(order, 1)).view(pixels.shape)

    return change


def rotation(degrees: float) -> Change:
    """Anticlockwise about the centre, bilinearly, filling with black."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = torch.tensor([[[cosine, -sine, 0], [sine, cosine, 0]]])

    def change(pixels: Tensor) -> Tensor:
        planes = pixels.permute(0, 3, 1, 2).flatten(0, 1)[None].float()
        grid = F.affine_grid(matrix, list(planes.shape), align_corners=False)
        turned = F.grid_sample(planes, grid, align_corners=False).round_().byte()
        return turned[0].unflatten(0, (len(pixels), -1)).permute(0, 2, 3, 1).contiguous()

    return change
