"""The one training loop."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from cambium import progress
from cambium.data.images import ImageSet
from cambium.engine.accumulating import Accumulator, Gradients, Loss
from cambium.engine.core import Engine
from cambium.engine.loading import Batch
from cambium.engine.optimising import Optimiser, Training
from cambium.errors import CambiumError
from cambium.nets import kernels

GPU_CHECK_STEPS = 50  # looking at a loss makes the host wait for the device


@dataclass(frozen=True)
class Step:
    epoch: int
    batch: Batch
    gradients: Gradients


class Trainer:
    """Trains the parameters of `module` that require gradients.

    A method that keeps `optimiser` as an attribute saves its momentum and step count.
    `phase` names it in the history and gives it randomness of its own.
    """

    def __init__(
        self, engine: Engine, module: nn.Module, training: Training, phase: str = "train"
    ) -> None:
        self.engine, self.module, self.settings, self.phase = engine, module, training, phase
        self.optimiser = Optimiser(training)
        self.epoch = self.position = 0  # of the batch in hand
        self._accumulator = Accumulator(engine, module)

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return self._accumulator.trained

    def gradients(self, loss: Loss, batch: Batch) -> Gradients:
        """Accumulated over pieces of the batch where that is faster, or needed to fit."""
        return self._accumulator(loss, batch, self.phase, self.optimiser.steps)

    def apply(self, gradients: Gradients) -> None:
        """One optimiser step, at the current epoch's learning rate."""
        if self.engine.device.type == "cpu" or self.optimiser.steps % GPU_CHECK_STEPS == 0:
            for name, value in gradients.terms.items():
                if not value.isfinite():
                    raise CambiumError(
                        f"The loss {name!r} became {float(value)} in epoch {self.epoch + 1} of "
                        f"stage {self.engine.stage + 1} ({self.phase}). Lower the learning rate."
                    )
        self.optimiser.step(self.trained, gradients.tensors, self.settings.lr_at(self.epoch))
        when = (self.engine.stage, self.phase, self.epoch)
        self.engine.history.add(when, gradients.terms, gradients.images)

    def steps(
        self, loss: Loss, images: ImageSet, prepare: Callable[[Batch], Batch] | None = None
    ) -> Iterator[Step]:
        """Yields after each update. `prepare` makes batch-wide choices, before any splitting."""
        settings, engine = self.settings, self.engine
        count = len(images)
        if settings.drop_last and count > settings.batch_size:
            count -= count % settings.batch_size
        total = settings.epochs * count
        with progress.bar(self.phase.capitalize(), total, engine.progress) as advance:
            for epoch in range(settings.epochs):
                rows = engine.shuffled(len(images), settings.batch_size, self.phase, epoch)
                rows = rows[: math.ceil(count / settings.batch_size)]
                for position, batch in enumerate(engine.batches(images, rows, self.phase, epoch)):
                    self.epoch, self.position = epoch, position
                    if prepare:
                        with torch.no_grad(), kernels.computing_in(engine.hardware.training_dtype):
                            batch = prepare(batch)
                    gradients = self.gradients(loss, batch)
                    self.apply(gradients)
                    advance(len(batch))
                    yield Step(epoch, batch, gradients)
                    del gradients  # as large as the net: free them before the next are made

    def fit(
        self, loss: Loss, images: ImageSet, prepare: Callable[[Batch], Batch] | None = None
    ) -> None:
        deque(self.steps(loss, images, prepare), maxlen=0)
