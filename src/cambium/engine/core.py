"""What a method is given to work with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cambium import progress
from cambium.data.images import ImageSet
from cambium.data.view import View
from cambium.engine import randomness
from cambium.engine.encoding import Features
from cambium.engine.hardware import Hardware
from cambium.engine.history import History
from cambium.engine.inference import over_batches
from cambium.engine.loading import Batch, ahead, decode_batch, to_batch
from cambium.engine.screening import Screen
from cambium.nets.backbone import Backbone


class Engine:
    """The backbone, the device, features, batches and randomness. It knows no method."""

    def __init__(
        self,
        backbone: Backbone,
        view: View,
        hardware: Hardware,
        seed: int,
        workers: int | None = None,
        micro_batch: int | None = None,
        cache: bool = True,
        progress: bool = True,
    ) -> None:
        backbone.device = self.device = hardware.device
        self.backbone, self.view, self.hardware, self.seed = backbone, view, hardware, seed
        self.workers = workers or torch.get_num_threads()
        self.micro_batch, self.progress = micro_batch, progress
        self.stage = 0
        self.history = History()
        self.features = Features(backbone, hardware, self.workers, cache, progress)
        self.screen = Screen(self.workers, cache, progress)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def rng(self, *keys: int | str) -> np.random.Generator:
        """The same draws for the same seed, stage and keys."""
        return randomness.generator(self.seed, self.stage, *keys)

    def seeded(self, *keys: int | str) -> AbstractContextManager[None]:
        return randomness.torch_seeded(self.rng(*keys), self.device)

    def batch(self, images: ImageSet, *keys: int | str) -> Batch:
        """All of `images` as one batch; `keys` decide its augmentation."""
        return to_batch(images, decode_batch(images, self.rng("batch", *keys)), self.device)

    def batches(
        self, images: ImageSet, rows: Sequence[np.ndarray], *keys: int | str
    ) -> Iterator[Batch]:
        """One batch for each array of rows, decoded ahead on threads."""

        def decode(index: int) -> tuple[ImageSet, Tensor]:
            chosen = images.subset(rows[index])
            return chosen, decode_batch(chosen, self.rng("batch", *keys, index))

        for chosen, decoded in ahead(decode, range(len(rows)), self.workers):
            yield to_batch(chosen, decoded, self.device)

    def score(
        self, function: Callable[[Tensor, slice], dict[str, Tensor]], images: ImageSet
    ) -> dict[str, Tensor]:
        """`function(pixels, rows)` over all images without gradients, joined on the CPU."""
        parts = []
        with progress.bar("Predicting", len(images), self.progress) as advance:
            for rows, part in over_batches(function, images, self.hardware, self.workers):
                parts.append({name: values.cpu() for name, values in part.items()})
                advance(rows.stop - rows.start)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def shuffled(self, count: int, batch_size: int, *keys: int | str) -> list[np.ndarray]:
        """A random order of `count` rows, cut into batches; the last may be smaller."""
        order = self.rng("order", *keys).permutation(count)
        return [order[start : start + batch_size] for start in range(0, count, batch_size)]
