"""The one training loop."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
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

    A method that keeps `optimiser` as an attribute saves its momentum and step count, and may hand
    it to a later trainer.
    `phase` names it in the history and gives it randomness of its own.
    `lr_scales` multiplies the rate of the parameters whose names begin so; the first match counts.
    `whole_batches` is for a loss that compares a batch's images, and so cannot be split.
    """

    def __init__(
        self,
        engine: Engine,
        module: nn.Module,
        training: Training,
        phase: str = "train",
        optimiser: Optimiser | None = None,
        *,
        lr_scales: Mapping[str, float] | None = None,
        whole_batches: bool = False,
    ) -> None:
        if not isinstance(training, Training) or not isinstance(optimiser, Optimiser | None):
            given = optimiser if isinstance(training, Training) else training
            raise CambiumError(
                f"A Trainer makes its own optimiser from `Training` settings, and cannot use "
                f"{type(given).__name__}. Call Trainer(engine, module, Training(optimizer='adam', "
                "lr=0.001)), or pass the method's settings if they extend Training."
            )
        if not isinstance(phase, str):
            raise CambiumError(
                f"A Trainer's fourth argument is the phase's name, not {type(phase).__name__}. "
                "The `Training` settings choose the optimiser."
            )
        self.engine, self.module, self.settings, self.phase = engine, module, training, phase
        self.optimiser = optimiser or Optimiser(training)
        self.optimiser.settings = training
        self.epoch = self.position = 0  # of the batch in hand
        self.scheduled_epoch = 0  # runs ahead of `epoch` where `scale_epochs` has cut the epochs
        self._accumulator = Accumulator(engine, module, whole_batches)
        self._scaled = {
            prefix: training.model_copy(update={"lr": scale * training.lr})
            for prefix, scale in (lr_scales or {}).items()
        }

    def batches(self, data: ImageSet | Batch) -> Iterator[Batch]:
        """Every epoch's batches, shuffled. A `Batch` stands for data that is already tensors."""
        settings, engine = self.settings, self.engine
        count = len(data)
        batch_size = settings.batch_size_for(count)
        epochs = settings.epochs_for(count)
        if settings.drop_last and count > batch_size:
            count -= count % batch_size
        if not (total := epochs * count):
            return
        load = engine.loader(data)
        with progress.bar(self.phase.capitalize(), total, engine.progress) as advance:
            for epoch in range(epochs):
                self.scheduled_epoch = epoch * settings.epochs // epochs
                rows = engine.shuffled(len(data), batch_size, self.phase, epoch)
                rows = rows[: math.ceil(count / batch_size)]
                for position, batch in enumerate(load(rows, self.phase, epoch)):
                    self.epoch, self.position = epoch, position
                    if engine.preview and not epoch:
                        engine.preview(batch.images, batch)
                    yield batch
                    advance(len(batch))

    def gradients(self, loss: Loss, batch: Batch) -> Gradients:
        """Accumulated over pieces of the batch where that is faster, or needed to fit."""
        return self._accumulator(loss, batch, self.phase, self.optimiser.steps)

    def apply(self, gradients: Gradients) -> None:
        """One optimiser step, at the current epoch's learning rate."""
        engine = self.engine
        if engine.device.type == "cpu" or self.optimiser.steps % GPU_CHECK_STEPS == 0:
            for name, value in gradients.terms.items():
                if not math.isfinite(value):
                    raise CambiumError(
                        f"The loss {name!r} became {float(value)} in epoch {self.epoch + 1} of "
                        f"stage {engine.stage + 1} ({self.phase}). Lower the learning rate."
                    )
        self.optimiser.step(self._accumulator.trained, gradients.tensors, self._lr(gradients))
        when = (engine.stage, self.phase, self.epoch)
        engine.history.add(when, gradients.terms, gradients.images, gradients.logged)
        if engine.onlooker:
            engine.onlooker(self.phase, self.epoch, gradients.terms | gradients.logged)

    def steps(
        self, loss: Loss, images: ImageSet | Batch, prepare: Callable[[Batch], Batch] | None = None
    ) -> Iterator[Step]:
        """Yields after each update. `prepare` makes batch-wide choices, before any splitting."""
        for batch in self.batches(images):
            if prepare:
                with torch.no_grad(), kernels.computing_in(self.engine.hardware.training_dtype):
                    batch = prepare(batch)
            gradients = self.gradients(loss, batch)
            self.apply(gradients)
            yield Step(self.epoch, batch, gradients)
            del gradients  # as large as the net: free them before the next are made

    def fit(
        self, loss: Loss, images: ImageSet | Batch, prepare: Callable[[Batch], Batch] | None = None
    ) -> None:
        deque(self.steps(loss, images, prepare), maxlen=0)

    def _lr(self, gradients: Gradients) -> float | dict[str, float]:
        usual = self.settings.lr_at(self.scheduled_epoch)
        if not self._scaled:
            return usual
        rates = {
            prefix: scaled.lr_at(self.scheduled_epoch) for prefix, scaled in self._scaled.items()
        }
        return {
            name: next((lr for prefix, lr in rates.items() if name.startswith(prefix)), usual)
            for name in gradients.tensors
        }
