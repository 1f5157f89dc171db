"""The one training loop."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cambium import progress
from cambium.data.images import ImageSet
from cambium.engine.core import Engine
from cambium.engine.encoding import evaluating
from cambium.engine.loading import Batch
from cambium.engine.optimising import Optimiser, Training
from cambium.errors import CambiumError
from cambium.nets import kernels

Loss = Callable[[Batch], Mapping[str, Tensor]]
"""Named terms, which are summed. Each is a mean over the batch or does not depend on it."""

CPU_PIECE_PIXELS = 8 * 224**2  # larger pieces are no faster on a CPU, and take more memory
GPU_CHECK_STEPS = 50  # looking at a loss makes the host wait for the device


@dataclass(frozen=True)
class Gradients:
    tensors: dict[str, Tensor]
    """By parameter name. Parameters that the loss does not reach are absent."""
    terms: dict[str, Tensor]
    images: int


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
        self._piece = engine.micro_batch

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def gradients(self, loss: Loss, batch: Batch) -> Gradients:
        """Accumulated over pieces of the batch where it is too large for the device."""
        while True:
            piece = min(len(batch), self._piece or self._automatic_piece(batch))
            try:
                return self._accumulate(loss, batch, piece)
            except torch.OutOfMemoryError:
                if piece == 1:
                    raise CambiumError("The device has too little memory for one image.") from None
                self._piece = (piece + 1) // 2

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

    def _accumulate(self, loss: Loss, batch: Batch, piece: int) -> Gradients:
        trained = self.trained
        terms: dict[str, Tensor] = {}
        try:
            with self._training():
                for start in range(0, len(batch), piece):
                    part = batch[start : start + piece]
                    share = len(part) / len(batch)
                    if len(part) == 1:  # one image may give BatchNorm a single value a channel
                        for layer in self._batch_norms():
                            layer.eval()
                    values = {name: share * value for name, value in loss(part).items()}
                    total = torch.stack(list(values.values())).sum()
                    torch.autograd.backward(total, inputs=list(trained.values()))
                    for name, value in values.items():
                        terms[name] = terms.get(name, 0) + value.detach()
            tensors = {name: p.grad for name, p in trained.items() if p.grad is not None}
            return Gradients(tensors, terms, len(batch))
        finally:
            for parameter in trained.values():
                parameter.grad = None

    def _batch_norms(self) -> list[nn.Module]:
        """Those that are being trained."""
        kind = nn.modules.batchnorm._BatchNorm
        return [m for m in self.module.modules() if isinstance(m, kind) and not _is_frozen(m)]

    def _automatic_piece(self, batch: Batch) -> int:
        """Splitting would change BatchNorm's statistics."""
        if self.engine.device.type != "cpu" or self._batch_norms():
            return len(batch)
        return max(1, CPU_PIECE_PIXELS // batch.pixels.shape[2:].numel())

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Frozen parts stay in evaluation mode, so that their statistics cannot drift."""
        module, engine = self.module, self.engine
        with (
            evaluating(module),
            torch.enable_grad(),
            kernels.computing_in(engine.hardware.training_dtype),
            engine.seeded(self.phase, self.optimiser.steps),
        ):
            _train_unfrozen(module)
            yield


def _train_unfrozen(module: nn.Module) -> None:
    if not _is_frozen(module):
        module.training = True
        for child in module.children():
            _train_unfrozen(child)


def _is_frozen(module: nn.Module) -> bool:
    has_parameters = next(module.parameters(), None) is not None
    return has_parameters and not any(p.requires_grad for p in module.parameters())
