"""Preprocessing as a value that can be compared, saved and used in a cache key."""

import math
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from cambium.settings import Settings

MAX_SIZE = 2048
CROP_ASPECTS = (3 / 4, 4 / 3)
MAX_ASPECT = 16  # longer strips are trimmed before they are enlarged; only the centre is kept


class View(Settings):
    """How a decoded image becomes a network's input.

    The clean view resizes and takes the centre. The augmented view takes a random crop, resizes
    it bilinearly and may mirror it.
    """

    size: int = Field(default=224, ge=1, le=MAX_SIZE)
    """Side of the square that the network sees."""
    resize: int = Field(default=256, ge=1, le=2 * MAX_SIZE)
    """The shorter side before the centre crop."""
    squash: bool = False
    """Resize both sides to `resize`, giving up the aspect ratio."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    reduce_jpegs: bool = False
    """Decode large JPEGs at 1/2, 1/4 or 1/8 scale, to no less than twice `resize`."""
    augmented: bool = False
    crop_area: tuple[PositiveFloat, PositiveFloat] = (0.08, 1.0)
    """The share of the image that a random crop covers."""
    flip: bool = True

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.size})")
        return self

    def at_size(self, size: int) -> Self:
        """The same framing at another resolution."""
        return self.replace(size=size, resize=max(size, size * self.resize // self.size))

    def identity(self) -> dict[str, Any]:
        """What decides the pixels of the clean view."""
        return self.model_dump(exclude={"augmented", "crop_area", "flip"})

    @property
    def least_side(self) -> int | None:
        return 2 * self.resize if self.reduce_jpegs else None

    def centre(self, image: Image.Image) -> Image.Image:
        short = min(image.size)
        if self.squash:
            target = (self.resize, self.resize)
        else:
            if max(image.size) > MAX_ASPECT * short:
                image = _middle(image, *(min(side, MAX_ASPECT * short) for side in image.size))
            target = (self.resize * image.width // short, self.resize * image.height // short)
        resized = image.resize(target, Image.Resampling[self.interpolation.upper()])
        return _middle(resized, self.size, self.size)

    def augment(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        crop = self._random_crop(image, rng)
        crop = crop.resize((self.size, self.size), Image.Resampling.BILINEAR)
        mirrored = self.flip and rng.random() < 0.5
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else crop

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, 3) to float32 (B, 3, H, W), channels last in memory."""
        mean, std = torch.tensor((self.mean, self.std)).to(pixels.device, non_blocking=True)
        return pixels.float().div_(255).sub_(mean).div_(std).permute(0, 3, 1, 2)

    def _random_crop(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        """Inception's crop: uniform area, log-uniform aspect, ten tries, then the centre."""
        narrow, wide = CROP_ASPECTS
        for _ in range(10):
            area = image.width * image.height * rng.uniform(*self.crop_area)
            aspect = math.exp(rng.uniform(math.log(narrow), math.log(wide)))
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < width <= image.width and 0 < height <= image.height:
                left = int(rng.integers(image.width - width + 1))
                top = int(rng.integers(image.height - height + 1))
                return image.crop((left, top, left + width, top + height))
        width = min(image.width, round(image.height * wide))
        return _middle(image, width, min(image.height, round(image.width / narrow)))


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


# PILOT leaves pixels in 0..1, although its checkpoints were trained on -1..1.
PILOT_VIEW = View(size=224, resize=256, interpolation="bicubic", crop_area=(0.05, 1.0))
NAMED_VIEWS = {
    "pilot": PILOT_VIEW,
    "pilot-coda": View(size=224, resize=256, interpolation="bilinear"),
    "pilot-coda-cifar": View(size=224, resize=224, interpolation="bilinear"),
}
