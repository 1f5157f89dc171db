"""What a method is given to work with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cambium import progress
from cambium.data.augmenting import augment, changes_pixels
from cambium.data.images import ImageSet
from cambium.data.transfers import to_device
from cambium.data.view import View
from cambium.engine import randomness
from cambium.engine.encoding import Features
from cambium.engine.hardware import Hardware
from cambium.engine.history import History
from cambium.engine.inference import batch_slices, compute_in_halves, over_batches
from cambium.engine.loading import Batch, ahead, decode_batch, decode_for, to_batch
from cambium.engine.screening import Screen
from cambium.engine.streams import in_streams
from cambium.nets.backbone import Backbone

# Larger images keep a net busy for longer than they take to decode.
RESIDENT_SIDE, RESIDENT_BYTES = 64, 2**30
GROUP_VALUES = 2**17
PASS_IMAGES = 128  # augmented at a time; fixed, so that every device gets the same draws

Result = TypeVar("Result")
Loader = Callable[..., Iterator[Batch]]
"""From arrays of rows, and keys that decide the augmentation, to their batches."""
Preview = Callable[[ImageSet, Batch | None], None]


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
        self._positions: dict[tuple[int | str, ...], randomness.Positions] = {}
        self.history = History()
        # A benchmark's ways to watch. Neither changes anything, and no method sets them.
        self.preview: Preview | None = None
        """Is shown each batch of a first epoch before it is learnt."""
        self.onlooker: Callable[[str, int, Mapping[str, Tensor]], None] | None = None
        """Is told the phase, the epoch, and the loss terms and logged values after each update."""
        self.features = Features(backbone, hardware, self.workers, cache, progress)
        self.screen = Screen(self.workers, cache, progress)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def rng(self, *keys: int | str) -> np.random.Generator:
        """The same draws for the same seed, stage and keys."""
        return randomness.generator(self.seed, self.stage, *keys)

    def rng_at(self, position: int, *keys: int | str) -> np.random.Generator:
        """`rng` for each step of a loop. It is valid until the next call with these keys."""
        if (found := self._positions.get((self.stage, *keys))) is None:
            found = randomness.Positions(self.seed, self.stage, *keys)
            self._positions = {k: v for k, v in self._positions.items() if k[0] == self.stage}
            self._positions[self.stage, *keys] = found
        return found.at(position)

    def seeded(self, *keys: int | str) -> AbstractContextManager[None]:
        return randomness.torch_seeded(self.rng(*keys), self.device)

    def batch(self, images: ImageSet, *keys: int | str) -> Batch:
        """All of `images` as one batch; `keys` decide its augmentation."""
        rng = self.rng("batch", *keys)
        return to_batch(images, decode_for(self.device, images, rng), self.device, rng)

    def as_batch(self, values: Tensor, images: ImageSet) -> Batch:
        """Features or scores in the place of the pixels, for training what comes after the net."""
        return Batch(values.to(self.device), torch.tensor(images.labels, device=self.device))

    def batches(
        self, images: ImageSet, rows: Sequence[np.ndarray], *keys: int | str
    ) -> Iterator[Batch]:
        """One batch for each array of rows, decoded ahead on threads."""

        def decode(index: int) -> tuple[ImageSet, Tensor, np.random.Generator]:
            chosen, rng = images.subset(rows[index]), self.rng("batch", *keys, index)
            return chosen, decode_for(self.device, chosen, rng), rng

        for chosen, decoded, rng in ahead(decode, range(len(rows)), self.workers):
            yield to_batch(chosen, decoded, self.device, rng)

    def loader(self, data: ImageSet | Batch) -> Loader:
        """`batches` for data that is read many times. Small images stay on the device, decoded."""
        if isinstance(data, Batch):
            return lambda rows, *keys: (data[each] for each in rows)
        view = data.view
        held = len(data) * view.size**2 * view.channels
        if view.crops_originals or view.size > RESIDENT_SIDE or held > RESIDENT_BYTES:
            return partial(self.batches, data)
        decoded, random = decode_batch(data).to(self.device), changes_pixels(view)

        def batches(rows: Sequence[np.ndarray], *keys: int | str) -> Iterator[Batch]:
            """Several at a time, since for small ones each call costs more than its work."""
            group = max(1, GROUP_VALUES * len(data) // held // len(rows[0]))
            for start in range(0, len(rows), group):
                rng = self.rng("batch", *keys, start) if view.augmented and random else None
                each = np.concatenate(rows[start : start + group])
                chosen = decoded.index_select(0, to_device(torch.from_numpy(each), self.device))
                whole = to_batch(data.subset(each), chosen, self.device, rng)
                yield from whole.split(list(map(len, rows[start : start + group])))

        return batches

    def augmented(self, decoded: Tensor, rng: np.random.Generator) -> Tensor:
        """A net's input in training, from the bytes of the clean view."""
        return self.view.normalise(augment(decoded, self.view, rng))

    def score(
        self, function: Callable[[Tensor, slice], dict[str, Tensor]], images: ImageSet
    ) -> dict[str, Tensor]:
        """`function(pixels, rows)` over all images without gradients, joined on the CPU."""

        def on_cpu(pixels: Tensor, rows: slice) -> dict[str, Tensor]:
            return {name: values.cpu() for name, values in function(pixels, rows).items()}

        parts = []
        with progress.bar("Predicting", len(images), self.progress) as advance:
            for rows, part in over_batches(on_cpu, images, self.hardware, self.workers):
                parts.append(part)
                advance(rows.stop - rows.start)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def passing(
        self, function: Callable[[Tensor], Result], images: ImageSet, *keys: int | str
    ) -> Iterator[Result]:
        """`in_pieces` for all these images, which may be augmented."""
        rows = np.split(np.arange(len(images)), range(PASS_IMAGES, len(images), PASS_IMAGES))
        for batch in self.batches(images, rows, "pass", *keys):
            yield from self.in_pieces(function, batch.pixels)

    def in_pieces(self, function: Callable[[Tensor], Result], pixels: Tensor) -> Iterator[Result]:
        """`function` without gradients on consecutive pieces, of the size that is fastest."""

        def compute(rows: slice) -> list[Result]:
            return compute_in_halves(lambda part: function(pixels[part]), rows, self.hardware)

        slices = batch_slices(len(pixels), self.view, self.hardware)
        mapping = in_streams if self.device.type == "cpu" else map
        return chain.from_iterable(mapping(compute, slices))

    def augmented_features(self, net: nn.Module, images: ImageSet, *keys: int | str) -> Batch:
        """Of one random view of each image, for training a head while the net stands still."""
        return self.as_batch(torch.cat([*self.passing(net, images.augmented(), *keys)]), images)

    def shuffled(self, count: int, batch_size: int, *keys: int | str) -> list[np.ndarray]:
        """A random order of `count` rows, cut into batches; the last may be smaller."""
        order = self.rng("order", *keys).permutation(count)
        return [order[start : start + batch_size] for start in range(0, count, batch_size)]
