"""The one training loop."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from cambium.data.images import ImageSet
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Loss
from cambium.engine.optimising import Optimiser, Training
from cambium.engine.step import Accumulator, Gradients
from cambium.errors import CambiumError
from cambium.nets import kernels

GPU_CHECK_STEPS = 50  # looking at a loss makes the host wait for the device


@dataclass(frozen=True)
class Step:
    """One update that `Trainer.steps` has made."""

    epoch: int
    batch: Batch
    gradients: Gradients


class Trainer:
    """Trains the parameters of a module that require gradients.

    It owns the precision, micro-batches, the schedule, progress, the history and the check for
    losses that are not finite.

    Args:
        engine: The method's engine.
        module: What is trained.
        training: The epochs, the batch size, the optimiser and its schedule.
        phase: Names this training in the history, and gives it randomness of its own.
        optimiser: An earlier trainer's `optimiser`, to go on with its momentum and step count.
            A method that keeps it as an attribute saves both.
        lr_scales: Factors for the rate of the parameters whose names begin so. The first match
            counts.
        whole_batches: For a loss that compares a batch's images, and so cannot be split.

    Example:
        ```python
        def loss(batch):
            return F.cross_entropy(self.head(self.net(batch.pixels)), batch.labels)

        Trainer(self.engine, self, self.settings).fit(loss, stage.images.augmented())
        ```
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
        self.module = module
        self.settings = training
        self.phase = phase
        self.optimiser = optimiser or Optimiser(training)
        self.optimiser.settings = training
        self.epoch = self.position = 0  # of the batch in hand
        self.scheduled_epoch = 0  # runs ahead of `epoch` where `scale_epochs` has cut the epochs
        self._accumulator = Accumulator(engine, module, whole_batches)
        self._scaled = {
            prefix: training.model_copy(update={"lr": scale * training.lr})
            for prefix, scale in (lr_scales or {}).items()
        }

    @property
    def engine(self) -> Engine:
        """The engine that it trains on. `Method.use_engine` replaces it for each stage."""
        return self._accumulator.engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._accumulator.engine = engine

    def batches(self, data: ImageSet | Batch) -> Iterator[Batch]:
        """Yield the shuffled batches of every epoch, for a loop of the method's own.

        Args:
            data: Images, or one `Batch` of data that is tensors already.

        Example:
            ```python
            for batch in trainer.batches(stage.images.augmented()):
                trainer.apply(trainer.gradients(loss, batch))
            ```
        """
        settings, engine = self.settings, self.engine
        count = len(data)
        batch_size = settings.batch_size_for(count)
        epochs = settings.epochs_for(count)
        if settings.drop_last and count > batch_size:
            count -= count % batch_size
        if not (total := epochs * count):
            return
        steps = math.ceil(count / batch_size)
        orders = (
            engine.shuffled(len(data), batch_size, self.phase, epoch)[:steps]
            for epoch in range(epochs)
        )
        for epoch, position, batch in engine.stream(engine.loader(data), orders, self.phase, total):
            self.epoch, self.position = epoch, position
            self.scheduled_epoch = epoch * settings.epochs // epochs
            yield batch

    def gradients(self, loss: Loss, batch: Batch) -> Gradients:
        """Compute the gradient of a loss on one batch, in micro-batches where that helps.

        Returns:
            The gradient by parameter name, with the loss's terms, logged values and outputs.
        """
        return self._accumulator(loss, batch, self.phase, self.optimiser.steps)

    def apply(self, gradients: Gradients) -> None:
        """Take one optimiser step at the current epoch's learning rate, and record it."""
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
        for callback in engine.callbacks:
            callback.on_step_end(self.phase, self.epoch, gradients.terms | gradients.logged)

    def steps(
        self, loss: Loss, images: ImageSet | Batch, prepare: Callable[[Batch], Batch] | None = None
    ) -> Iterator[Step]:
        """Train as `fit` does, and yield after each update."""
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
        """Train for all epochs.

        Args:
            loss: From a `Batch` to a scalar, a dict of named scalars or a `LossOutput`.
            images: Images, or one `Batch` of data that is tensors already.
            prepare: Changes each whole batch without gradients, before it is split.
        """
        deque(self.steps(loss, images, prepare), maxlen=0)

    def _lr(self, gradients: Gradients) -> float | dict[str, float]:
        """Return the current learning rate, or each parameter's if some are scaled."""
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
