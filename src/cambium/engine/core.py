"""The engine: what a method is given to work with, and the callbacks that watch its training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cambium import progress
from cambium.data.augmenting import augment, changes_pixels
from cambium.data.images import ImageSet
from cambium.data.transfers import to_device
from cambium.data.view import View
from cambium.engine import randomness
from cambium.engine.batches import Batch, decode_batch, decode_for, to_batch
from cambium.engine.hardware import Hardware
from cambium.engine.history import History
from cambium.engine.inference import batch_slices, compute_in_halves, over_batches
from cambium.engine.threads import parallel_map, prefetch_map
from cambium.nets.backbone import Backbone

if TYPE_CHECKING:  # encoders are built on the engine's parts, and handed to it
    from cambium.encoders.image import ImageFeatures
    from cambium.encoders.screening import ImageValidator

# Larger images keep a net busy for longer than they take to decode.
RESIDENT_SIDE, RESIDENT_BYTES = 64, 2**30
GROUP_VALUES = 2**17
PASS_IMAGES = 128  # augmented at a time; fixed, so that every device gets the same draws

Result = TypeVar("Result")
Loader = Callable[..., Iterator[Batch]]
"""From arrays of rows, and keys that decide the augmentation, to their batches."""


class Callback:
    """Watches training, and changes nothing. `Model.learn_stage` takes a list of them.

    `Engine.stream` calls `on_batch_begin`, and `Trainer.apply` calls `on_step_end`.
    """

    scores_within_stage = False
    """Whether it scores a stage's images online, so that no label may be used before its batch."""

    def on_batch_begin(self, batch: Batch) -> None:
        """See a batch of a first epoch before it is learnt."""

    def on_step_end(self, phase: str, epoch: int, values: Mapping[str, Tensor]) -> None:
        """See the loss terms and the logged values of an update."""


@dataclass(frozen=True, eq=False, repr=False)
class Engine:
    """The backbone, the device, features, batches and randomness. It knows no method.

    An engine is immutable. The model gives its method a new one for each stage, so read
    `self.engine` when you need it, and do not keep it elsewhere.

    Args:
        backbone: The pre-trained net. `backbone.net` is shared and frozen, and
            `backbone.trainable_copy()` is the method's own.
        view: How an image becomes the net's input.
        hardware: The device and the precision.
        seed: With `stage`, it decides every random draw.
        features: Call it with images, and optionally an encoder, for their cached features.
        validator: Checks and identifies images.
        workers: The number of threads that decode images.
        micro_batch: The most images in a forward pass of training, if the user has set a limit.
        progress: Whether progress bars are shown.
        history: The losses of the latest stage.
        stage: The index of the stage that the method has last grown for.
        callbacks: Those that watch the training.

    Example:
        ```python
        def learn(self, stage):
            chosen = self.engine.rng("sample").permutation(len(stage.images))[:100]
            features = self.engine.features(stage.images.subset(chosen))
        ```
    """

    backbone: Backbone
    view: View
    hardware: Hardware
    seed: int
    features: "ImageFeatures"
    validator: "ImageValidator"
    workers: int
    micro_batch: int | None = None
    progress: bool = True
    history: History = field(default_factory=History)
    stage: int = 0
    callbacks: tuple[Callback, ...] = ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def device(self) -> torch.device:
        """Where the method's tensors are."""
        return self.hardware.device

    @property
    def is_scored_online(self) -> bool:
        """Whether the stage is scored as it is learnt, so no label may be used before its batch."""
        return any(callback.scores_within_stage for callback in self.callbacks)

    # Randomness

    def rng(self, *keys: int | str) -> np.random.Generator:
        """Return a generator whose draws are the same for the same seed, stage and keys."""
        return randomness.generator(self.seed, self.stage, *keys)

    def rng_at(self, position: int, *keys: int | str) -> np.random.Generator:
        """Return `rng` for one step of a loop. It is valid until the next call with these keys."""
        if keys not in self._positions:
            self._positions[keys] = randomness.Positions(self.seed, self.stage, *keys)
        return self._positions[keys].at(position)

    @cached_property
    def _positions(self) -> dict[tuple[int | str, ...], randomness.Positions]:
        return {}

    def seeded(self, *keys: int | str) -> AbstractContextManager[None]:
        """Seed torch's generators for a block, from the seed, the stage and the keys."""
        return randomness.torch_seeded(self.rng(*keys), self.device)

    def shuffled(self, count: int, batch_size: int, *keys: int | str) -> list[np.ndarray]:
        """Return a random order of `count` rows, cut into batches. The last may be smaller."""
        order = self.rng("order", *keys).permutation(count)
        return [order[start : start + batch_size] for start in range(0, count, batch_size)]

    # Batches

    def stream(
        self, load: Loader, epochs: Iterable[Sequence[np.ndarray]], phase: str, total: int
    ) -> Iterator[tuple[int, int, Batch]]:
        """Yield each batch after its epoch and its position. All learning by batches runs on this.

        `epochs` has the rows of each batch of each epoch, and `total` is their number in all.
        """
        with progress.bar(phase.capitalize(), total, self.progress) as advance:
            for epoch, rows in enumerate(epochs):
                for position, batch in enumerate(load(rows, phase, epoch)):
                    if epoch == 0:
                        for callback in self.callbacks:
                            callback.on_batch_begin(batch)
                    yield epoch, position, batch
                    advance(len(batch))

    def batch(self, images: ImageSet, *keys: int | str) -> Batch:
        """Return all of `images` as one batch. `keys` decide its augmentation."""
        rng = self.rng("batch", *keys)
        return to_batch(images, decode_for(self.device, images, rng), self.device, rng)

    def as_batch(self, values: Tensor, images: ImageSet) -> Batch:
        """Put features or scores in the place of the pixels, to train what follows the net."""
        return Batch(values.to(self.device), torch.tensor(images.labels, device=self.device))

    def batches(
        self, images: ImageSet, rows: Sequence[np.ndarray], *keys: int | str
    ) -> Iterator[Batch]:
        """Yield one batch for each array of rows, decoded ahead on threads."""

        def decode(index: int) -> tuple[ImageSet, Tensor, np.random.Generator]:
            chosen = images.subset(rows[index])
            rng = self.rng("batch", *keys, index)
            return chosen, decode_for(self.device, chosen, rng), rng

        for chosen, decoded, rng in prefetch_map(decode, range(len(rows)), self.workers):
            yield to_batch(chosen, decoded, self.device, rng)

    def loader(self, data: ImageSet | Batch) -> Loader:
        """Return `batches` for data that is read many times. Small images stay on the device."""
        if isinstance(data, Batch):
            return lambda rows, *keys: (data[each] for each in rows)
        view = data.view
        held = len(data) * view.size**2 * view.channels
        if view.crops_originals or view.size > RESIDENT_SIDE or held > RESIDENT_BYTES:
            return partial(self.batches, data)
        decoded = decode_batch(data).to(self.device)
        is_random = view.augmented and changes_pixels(view)

        def batches(rows: Sequence[np.ndarray], *keys: int | str) -> Iterator[Batch]:
            """Make several at a time, since for small ones a call costs more than its work."""
            group = max(1, GROUP_VALUES * len(data) // held // len(rows[0]))
            for start in range(0, len(rows), group):
                rng = self.rng("batch", *keys, start) if is_random else None
                each = np.concatenate(rows[start : start + group])
                chosen = decoded.index_select(0, to_device(torch.from_numpy(each), self.device))
                whole = to_batch(data.subset(each), chosen, self.device, rng)
                yield from whole.split(list(map(len, rows[start : start + group])))

        return batches

    def augmented(self, decoded: Tensor, rng: np.random.Generator) -> Tensor:
        """Return a net's input in training, from the bytes of the clean view."""
        return self.view.normalise(augment(decoded, self.view, rng))

    # Inference

    def score(
        self, function: Callable[[Tensor, slice], dict[str, Tensor]], images: ImageSet
    ) -> dict[str, Tensor]:
        """Apply `function(pixels, rows)` to all images without gradients, and join on the CPU."""

        def on_cpu(pixels: Tensor, rows: slice) -> dict[str, Tensor]:
            return {name: values.cpu() for name, values in function(pixels, rows).items()}

        parts = []
        with progress.bar("Predicting", len(images), self.progress) as advance:
            for rows, part in over_batches(on_cpu, images, self.hardware, self.workers):
                parts.append(part)
                advance(rows.stop - rows.start)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def map_batches(
        self, function: Callable[[Tensor], Result], images: ImageSet, *keys: int | str
    ) -> Iterator[Result]:
        """Apply `function` to each batch without gradients, and yield the results in order."""
        rows = np.split(np.arange(len(images)), range(PASS_IMAGES, len(images), PASS_IMAGES))
        for batch in self.batches(images, rows, "pass", *keys):
            yield from self.map_micro_batches(function, batch.pixels)

    def map_micro_batches(
        self, function: Callable[[Tensor], Result], pixels: Tensor
    ) -> Iterator[Result]:
        """Apply `function` without gradients to consecutive micro-batches of the fastest size."""

        def compute(rows: slice) -> list[Result]:
            return compute_in_halves(lambda part: function(pixels[part]), rows, self.hardware)

        slices = batch_slices(len(pixels), self.view, self.hardware)
        mapping = parallel_map if self.device.type == "cpu" else map
        return chain.from_iterable(mapping(compute, slices))

    def augmented_features(self, net: nn.Module, images: ImageSet, *keys: int | str) -> Batch:
        """Return the features of one random view of each image, to train a head on."""
        return self.as_batch(torch.cat([*self.map_batches(net, images.augmented(), *keys)]), images)
