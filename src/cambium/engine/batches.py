"""The `Batch`, and the decoding of images into batches on the device."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cambium.data import resizing
from cambium.data.augmenting import augment
from cambium.data.images import ImageSet
from cambium.data.sources import ArraySource
from cambium.data.transfers import pinned_for, to_device

NO_IMAGES = ImageSet.unlabelled([])
NO_PIXELS = torch.empty(0)


@dataclass(frozen=True)
class Batch:
    """Images on the device, as a loss function or `observe` is given them.

    Index it with a slice or an array of rows, and join two with `+`.

    Args:
        pixels: Normalised float32 (B, C, H, W), or whatever else a loss starts from, such as
            features.
        labels: int64 (B,).
        images: Where the pixels came from, for memories that store the originals.
        extras: Anything else with a row for each image. It is split along with the batch.
        decoded: uint8 (B, H, W, C), for memories that store the clean view. None if augmented.

    Example:
        ```python
        def prepare(batch):
            return batch.with_extras(targets=teacher(batch.pixels))

        def loss(batch):
            return F.mse_loss(net(batch.pixels), batch.extras["targets"])
        ```
    """

    pixels: Tensor
    labels: Tensor
    images: ImageSet = NO_IMAGES
    extras: dict[str, Tensor] = field(default_factory=dict)
    decoded: Tensor | None = None

    @classmethod
    def without_pixels(cls, images: ImageSet) -> Self:
        """Make a batch whose images are not decoded, for a method that asks for their features."""
        return cls(NO_PIXELS, torch.from_numpy(images.labels.copy()), images)

    @property
    def has_pixels(self) -> bool:
        """Whether its images have been decoded."""
        return self.pixels is not NO_PIXELS

    def __len__(self) -> int:
        return self.labels.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> "Batch":
        images = self.images.subset(rows) if len(self.images) else self.images
        at = rows if isinstance(rows, slice) else to_device(torch.tensor(rows), self.labels.device)
        extras = {name: value[at] for name, value in self.extras.items()}
        decoded = None if self.decoded is None else self.decoded[at]
        return Batch(self.pixels[at], self.labels[at], images, extras, decoded)

    def __add__(self, other: "Batch") -> "Batch":
        decoded = [part.decoded for part in (self, other) if part.decoded is not None]
        return Batch(
            torch.cat([self.pixels, other.pixels]),
            torch.cat([self.labels, other.labels]),
            self.images + other.images if len(self.images) and len(other.images) else NO_IMAGES,
            {name: torch.cat([value, other.extras[name]]) for name, value in self.extras.items()},
            torch.cat(decoded) if len(decoded) == 2 else None,
        )

    def split(self, sizes: list[int]) -> list["Batch"]:
        """Cut a batch without extras into consecutive parts of these sizes."""
        images = [self.images.subset(slice(*ends)) for ends in pairwise(accumulate([0, *sizes]))]
        decoded = [None] * len(sizes) if self.decoded is None else self.decoded.split(sizes)
        parts = zip(
            self.pixels.split(sizes), self.labels.split(sizes), images, decoded, strict=True
        )
        return [Batch(pixels, labels, subset, {}, raw) for pixels, labels, subset, raw in parts]

    def with_extras(self, **extras: Tensor) -> Self:
        """Return the batch with these extras added."""
        return replace(self, extras=self.extras | extras)


def decode_batch(images: ImageSet, rng: np.random.Generator | None = None) -> Tensor:
    """Return uint8 (B, H, W, C): the clean view, or crops from `rng` if the view takes those."""
    view = images.view
    pixels = np.zeros((len(images), view.size, view.size, view.channels), np.uint8)
    if view.crops_originals and rng is None:
        raise ValueError("An augmented view needs a random generator.")
    inside = pixels[:, view.border : view.size - view.border, view.border : view.size - view.border]
    untouched = not view.crops_originals and view.resize == view.inside
    ready = {(view.inside, view.inside, channels) for channels in (1, view.channels) if untouched}
    for row, source in enumerate(images.sources):
        if type(source) is ArraySource and source.pixels.shape in ready:
            inside[row] = source.pixels
            continue
        image = source.open(view)
        image = view.augment(image, rng) if view.crops_originals and rng else view.centre(image)
        pixels[row] = np.asarray(image.convert("L"))[..., None] if view.grey else np.asarray(image)
    return torch.from_numpy(pixels)


def decode_for(
    device: torch.device, images: ImageSet, rng: np.random.Generator | None = None
) -> Tensor:
    """Do the host's share of the work for `to_batch`. A GPU resizes small images itself."""
    originals = None if device.type in ("cpu", "mps") else _small_originals(images)
    return pinned_for(device, decode_batch(images, rng) if originals is None else originals)


def _small_originals(images: ImageSet) -> Tensor | None:
    """Return uint8 (B, H, W, 3), if all images have one size that the device can resize."""
    view = images.view
    arrays: list[np.ndarray] = []
    for source in images.sources:
        if type(source) is ArraySource:
            arrays.append(source.pixels)
        else:
            arrays.append(np.asarray(source.open(view)))
        if arrays[-1].shape != arrays[0].shape or not resizing.suits(view, *arrays[0].shape[:2]):
            return None
    return torch.from_numpy(np.stack(arrays)).expand(-1, -1, -1, 3).contiguous()


def to_batch(
    images: ImageSet, decoded: Tensor, device: torch.device, rng: np.random.Generator | None = None
) -> Batch:
    """Send the bytes to the device, and augment (given `rng`) and normalise them there."""
    view = images.view
    labels = to_device(torch.from_numpy(images.labels.copy()), device)
    decoded = to_device(decoded, device)
    if decoded.shape[1:3] != (view.size, view.size):
        if rng and view.crops_originals:
            decoded = resizing.crops(decoded, view, rng)
        else:
            decoded = resizing.centres(decoded, view)
    pixels = decoded
    if rng and view.augmented:
        pixels = augment(decoded, view, rng, cropped=view.crops_originals)
    return Batch(view.normalise(pixels), labels, images, {}, None if view.augmented else decoded)
