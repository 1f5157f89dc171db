"""Augmentation of whole batches, (B, H, W, C) in 0..255, on whichever device they are."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.data.transfers import to_device
from cambium.data.view import View

# Castro et al., 2018, section 4.
BRIGHTNESS = (-63, 63)
CONTRAST = (0.2, 1.8)


def changes_pixels(view: View) -> bool:
    """Return whether augmenting under this view can change an image."""
    return view.shift != 0 or view.flip or view.jitter


def augment(pixels: Tensor, view: View, rng: np.random.Generator, cropped: bool = False) -> Tensor:
    """Augment the clean view, or crops that the decoder has taken and mirrored already."""
    if view.shift is None and not cropped:
        pixels = torch.cat([_resized_crop(image, view, rng) for image in pixels])
    if not cropped and (view.shift or view.flip):
        pixels = _moved(pixels, view.shift or 0, view.flip, rng)
    return _jittered(pixels, rng) if view.jitter else pixels


def _resized_crop(image: Tensor, view: View, rng: np.random.Generator) -> Tensor:
    left, top, right, bottom = view.random_box(view.size, view.size, rng)
    crop = image[None, top:bottom, left:right].permute(0, 3, 1, 2).float()
    return F.interpolate(crop, (view.size, view.size), mode="bilinear").permute(0, 2, 3, 1)


def _moved(pixels: Tensor, shift: int, flip: bool, rng: np.random.Generator) -> Tensor:
    """Shift and mirror each image, in one gather."""
    count, side = pixels.shape[:2]
    rows, columns = rng.integers(2 * shift + 1, size=(2, count, 1)) + np.arange(side)
    if flip:
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    padded = side + 2 * shift
    starts = torch.from_numpy((np.arange(count)[:, None] * padded + rows) * padded)
    places = _to(pixels, starts)[:, :, None] + _to(pixels, torch.from_numpy(columns))[:, None]
    flat = F.pad(pixels, (0, 0, *[shift] * 4)).flatten(0, 2)
    return flat.index_select(0, places.flatten()).view(pixels.shape)


def _jittered(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Change the brightness of a third of the images, and the contrast of another third."""
    count = len(pixels)
    kind = rng.integers(3, size=count)  # unchanged, brightness, contrast
    added = np.where(kind == 1, rng.uniform(*BRIGHTNESS, count), 0)
    factors = np.where(kind == 2, rng.uniform(*CONTRAST, count), 1)
    drawn = torch.tensor(np.stack([added, factors]), dtype=torch.float32)
    add, factor = _to(pixels, drawn)[:, :, None, None, None]
    means = pixels.mean((1, 2), keepdim=True, dtype=torch.float32)
    return torch.addcmul(means * (1 - factor) + add, pixels, factor).clamp_(0, 255)


def _to(like: Tensor, values: Tensor) -> Tensor:
    return to_device(values, like.device)
