"""Preprocessing as a value that can be compared, saved and used in a cache key."""

import math
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field, PositiveFloat, model_validator

from cambium.defaults import MAX_SIZE
from cambium.settings import Settings

if TYPE_CHECKING:  # a view is part of a model's record, and reading one needs no torch
    import torch
    from torch import Tensor

DECODING_CHOICES = ("colour_profiles", "pixel_range")
CROP_ASPECTS = (3 / 4, 4 / 3)
MAX_ASPECT = 16  # longer strips are trimmed before they are enlarged; only the centre is kept

PixelLevel = Annotated[int, Field(ge=0, le=65535)]
Box = tuple[int, int, int, int]
"""Left, top, right, bottom."""


class View(Settings):
    """The preprocessing that turns a decoded image into a network's input.

    The clean view resizes and takes the centre. The augmented view takes a random crop and resizes
    it bilinearly, or shifts the clean view; it may then mirror it. Each field below is a keyword
    argument, and `replace` returns a changed copy.

    Example:
        ```python
        view = cambium.View(size=128, resize=128, squash=True, mean=[0.5] * 3, std=[0.5] * 3)
        model = cambium.Model(preprocess=view)
        ```
    """

    size: int = Field(default=224, ge=1, le=MAX_SIZE)
    """Side of the square that the network sees."""
    resize: int = Field(default=256, ge=1, le=2 * MAX_SIZE)
    """The shorter side before the centre crop."""
    squash: bool = False
    """Resize both sides to `resize`, giving up the aspect ratio."""
    border: int = Field(default=0, ge=0)
    """Black pixels on each side of the centre crop. They count towards `size`."""
    grey: bool = False
    """One channel, normalised by the first of `mean` and `std`. For nets without pre-training."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    reduce_jpegs: bool = False
    """Decode large JPEGs at 1/2, 1/4 or 1/8 scale, to no less than twice `resize`."""
    colour_profiles: bool | None = None
    """Convert photos to sRGB by their colour profiles. The first learnt with one switches it on."""
    pixel_range: tuple[PixelLevel, PixelLevel] | None = None
    """Black and white in 16-bit images. By default the first such images learnt decide."""
    augmented: bool = False
    crop_area: tuple[PositiveFloat, PositiveFloat] = (0.08, 1.0)
    """The share of the image that a random crop covers."""
    shift: int | None = Field(default=None, ge=0, le=MAX_SIZE)
    """Instead of that crop, move the clean view by up to this many pixels, filling with black."""
    flip: bool = True
    jitter: bool = False
    """Change the brightness of a third of the images and the contrast of another, as EEIL does."""

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.inside < 1:
            raise ValueError(f"a border of {self.border} leaves nothing of {self.size} pixels")
        if self.resize < self.inside:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.inside})")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("pixel_range goes from black up to white, as in [0,1023]")
        return self

    @property
    def applies_profiles(self) -> bool:
        """Whether photos are converted to sRGB by their colour profiles."""
        return self.colour_profiles is not False

    @property
    def inside(self) -> int:
        """The side of the centre crop."""
        return self.size - 2 * self.border

    @property
    def channels(self) -> int:
        return 1 if self.grey else 3

    @property
    def crops_originals(self) -> bool:
        """Whether each use of an image needs its file, rather than its clean view."""
        return self.augmented and self.shift is None

    def at_size(self, size: int) -> Self:
        """Scale the view, and keep its framing.

        Args:
            size: The side of the square that the network is to see.

        Returns:
            A view whose resize, border and shift are scaled by the same factor.
        """
        border, resize = (size * length // self.size for length in (self.border, self.resize))
        shift = self.shift and size * self.shift // self.size
        resize = max(size - 2 * border, resize)
        return self.replace(size=size, resize=resize, border=border, shift=shift)

    def identity(self) -> dict[str, Any]:
        """Return the fields that decide the pixels of the clean view."""
        return self.model_dump(exclude={"augmented", "crop_area", "shift", "flip", "jitter"})

    def completed_by(self, other: "View") -> Self:
        """Return this view, with the other's choices of decoding where it has made none."""
        undecided = [name for name in DECODING_CHOICES if getattr(self, name) is None]
        return self.replace(**{name: getattr(other, name) for name in undecided})

    @property
    def least_side(self) -> int | None:
        """The length to which a JPEG's shorter side may be reduced while it is decoded."""
        return 2 * self.resize if self.reduce_jpegs else None

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """Return an image's width and height before the centre crop."""
        short = min(width, height)
        across, down = (short, short) if self.squash else (width, height)
        return self.resize * across // short, self.resize * down // short

    def centre(self, image: Image.Image) -> Image.Image:
        """Return the clean view of an image."""
        longest = MAX_ASPECT * min(image.size)
        if max(image.size) > longest and not self.squash:
            image = _middle(image, *(min(side, longest) for side in image.size))
        resampling = Image.Resampling[self.interpolation.upper()]
        resized = image.resize(self.resized(*image.size), resampling)
        framed = _middle(resized, self.inside, self.inside)
        return ImageOps.expand(framed, self.border) if self.border else framed

    def augment(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        """Return a random crop of an image, resized and perhaps mirrored."""
        crop = image.crop(self.random_box(*image.size, rng))
        crop = crop.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.mirrors(rng) else crop

    def mirrors(self, rng: np.random.Generator) -> bool:
        """Draw whether to mirror an image."""
        return self.flip and rng.random() < 0.5

    def normalise(self, pixels: "Tensor") -> "Tensor":
        """Turn pixels into a net's input.

        Args:
            pixels: (B, H, W, C) in 0..255.

        Returns:
            Normalised float32 (B, C, H, W), with the channels last in memory.
        """
        scaled = pixels / 255 if pixels.is_floating_point() else pixels.float().div_(255)
        if any(self.mean) or self.std != (1, 1, 1):
            mean, std = _on_device(self.mean, self.std, self.channels, pixels.device)
            scaled.sub_(mean).div_(std)
        return scaled.permute(0, 3, 1, 2)

    def random_box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        """Draw Inception's crop: uniform area, log-uniform aspect, ten tries, then the centre."""
        narrow, wide = CROP_ASPECTS
        for _ in range(10):
            area = width * height * rng.uniform(*self.crop_area)
            aspect = math.exp(rng.uniform(math.log(narrow), math.log(wide)))
            across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < across <= width and 0 < down <= height:
                left = int(rng.integers(width - across + 1))
                top = int(rng.integers(height - down + 1))
                return left, top, left + across, top + down
        across = min(width, round(height * wide))
        down = min(height, round(width / narrow))
        return middle_box((width, height), across, down)


@cache
def _on_device(
    mean: tuple[float, ...], std: tuple[float, ...], channels: int, device: "torch.device"
) -> tuple["Tensor", ...]:
    import torch

    return torch.tensor((mean[:channels], std[:channels]), device=device).unbind()


def middle_box(sides: tuple[int, int], width: int, height: int) -> Box:
    """Return the box of this width and height in the middle of an image."""
    left, top = round((sides[0] - width) / 2), round((sides[1] - height) / 2)
    return left, top, left + width, top + height


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.crop(middle_box(image.size, width, height))


# PILOT leaves pixels in 0..1, although its checkpoints were trained on -1..1. Like all code
# that reads with Pillow, it ignores colour profiles.
PILOT_VIEW = View(size=224, resize=256, crop_area=(0.05, 1.0), colour_profiles=False)
NAMED_VIEWS = {
    "pilot": PILOT_VIEW,
    "pilot-coda": View(size=224, resize=256, interpolation="bilinear", colour_profiles=False),
    "pilot-coda-cifar": View(size=224, resize=224, interpolation="bilinear", colour_profiles=False),
    "mnist": View(size=28, resize=28, grey=True, shift=0, flip=False),
    "cifar": View(
        size=32, resize=32, shift=4, mean=(0.5071, 0.4867, 0.4408), std=(0.2675, 0.2565, 0.2761)
    ),
}
