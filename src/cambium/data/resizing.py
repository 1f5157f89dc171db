"""Resizing small images on the device, to which they were sent at their own size.

Enlarging CIFAR's images on the host takes longer than a GPU needs to encode them. A resize is a
matrix product on each axis. With Pillow's own whole-number weights, in float64, it gives Pillow's
very bytes.
"""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cambium.data.transfers import to_device
from cambium.data.view import MAX_ASPECT, View, middle_box

LARGEST_SIDE = 256
ONE = 2**22  # in Pillow's fixed-point weights


def suits(view: View, height: int, width: int) -> bool:
    """Return whether the device can resize images of this size exactly as Pillow does.

    It can only enlarge: in shrinking, releases of Pillow take the axes in different orders.
    """
    short, long = sorted((height, width))
    plain = not (view.grey or view.border or view.interpolation == "nearest")
    return plain and long < view.size and long <= min(LARGEST_SIDE, MAX_ASPECT * short)


def centres(pixels: Tensor, view: View) -> Tensor:
    """Do what `view.centre` does, for uint8 (B, H, W, C)."""
    height, width = pixels.shape[1:3]
    target = view.resized(width, height)
    left, top, right, bottom = middle_box(target, view.size, view.size)
    across = _on_device(width, target[0], view.interpolation, pixels.device)[left:right]
    down = _on_device(height, target[1], view.interpolation, pixels.device)[top:bottom]
    return _resized(pixels, across[None], down[None])


def crops(pixels: Tensor, view: View, rng: np.random.Generator) -> Tensor:
    """Do what `view.augment` does, for uint8 (B, H, W, C), with the same draws."""
    height, width = pixels.shape[1:3]
    drawn = [(*view.random_box(width, height, rng), view.mirrors(rng)) for _ in range(len(pixels))]
    left, top, right, bottom, mirrored = to_device(torch.tensor(drawn), pixels.device).unbind(1)
    across = _crop_weights(left, right, width, view.size)
    across = torch.where(mirrored[:, None, None] > 0, across.flip(1), across)
    return _resized(pixels, across, _crop_weights(top, bottom, height, view.size))


def _resized(pixels: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Apply (B or 1, outputs, inputs) weights, rounding after each axis as Pillow does."""
    values = pixels.permute(0, 3, 1, 2).double()
    for weights in (across, down):  # each product leaves the other axis last
        values = torch.einsum("bcyx,bix->bciy", values, weights)
        values = values.add_(0.5).floor_().clamp_(0, 255)
    return values.to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def _crop_weights(starts: Tensor, ends: Tensor, side: int, size: int) -> Tensor:
    by_length = _of_every_length(side, size, starts.device).index_select(0, ends - starts - 1)
    columns = (torch.arange(side, device=starts.device) - starts[:, None]) % side
    return by_length.gather(2, columns[:, None].expand_as(by_length))


@lru_cache(4)
def _of_every_length(side: int, size: int, device: torch.device) -> Tensor:
    """Return (side, size, side): the weights of a crop at the edge, for each length from 1."""
    table = torch.zeros(side, size, side, dtype=torch.float64)
    for length in range(1, side + 1):
        table[length - 1, :, :length] = _weights(length, size, "bilinear")
    return to_device(table, device)


@lru_cache(16)
def _on_device(inputs: int, outputs: int, interpolation: str, device: torch.device) -> Tensor:
    return to_device(_weights(inputs, outputs, interpolation), device)


def _weights(inputs: int, outputs: int, interpolation: str) -> Tensor:
    """Return (outputs, inputs): what Pillow makes of each single pixel."""
    impulses = Image.fromarray(ONE * np.eye(inputs, dtype=np.int32))
    spread = impulses.resize((outputs, inputs), Image.Resampling[interpolation.upper()])
    return torch.from_numpy(np.asarray(spread).T / ONE)
