"""From image sets to batches on the device, decoded ahead of the computation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from cambium.data.images import ImageSet

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    """Normalised float32 (B, 3, H, W)."""
    labels: Tensor
    images: ImageSet
    """Where the pixels came from, for memories that store the originals."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Anything else with one row per image; split along with the batch."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> "Batch":
        extras = {name: value[rows] for name, value in self.extras.items()}
        return Batch(self.pixels[rows], self.labels[rows], self.images.subset(rows), extras)

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(
            torch.cat([self.pixels, other.pixels]),
            torch.cat([self.labels, other.labels]),
            self.images + other.images,
            {name: torch.cat([value, other.extras[name]]) for name, value in self.extras.items()},
        )

    def with_extras(self, **extras: Tensor) -> Self:
        return replace(self, extras=self.extras | extras)


def decode_batch(images: ImageSet, rng: np.random.Generator | None = None) -> Tensor:
    """uint8 (B, H, W, 3) under the set's view. An augmented view draws from `rng`."""
    view = images.view
    pixels = np.empty((len(images), view.size, view.size, 3), np.uint8)
    if view.augmented and rng is None:
        raise ValueError("An augmented view needs a random generator.")
    for row, source in enumerate(images.sources):
        image = source.open(view.least_side)
        image = view.augment(image, rng) if view.augmented and rng else view.centre(image)
        pixels[row] = np.asarray(image)
    return torch.from_numpy(pixels)


def to_batch(images: ImageSet, decoded: Tensor, device: torch.device) -> Batch:
    """Pixels cross to the device as bytes and are normalised there."""
    labels = torch.tensor(images.labels)
    if device.type == "cuda":
        decoded = decoded.pin_memory().to(device, non_blocking=True)
        labels = labels.pin_memory().to(device, non_blocking=True)
    return Batch(images.view.normalise(decoded.to(device)), labels.to(device), images)


def ahead(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """`map` on threads, in order, at most two items a worker ahead of the consumer.

    Pillow and torch release the interpreter lock, so threads overlap without copying or start-up.
    """
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
