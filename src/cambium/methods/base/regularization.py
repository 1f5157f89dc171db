"""What the methods share that hold important weights in place."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from cambium import progress
from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.engine.step import TrainableParts
from cambium.engine.trainer import Step
from cambium.methods.base.finetune import NetMethod, Softmax
from cambium.nets import kernels
from cambium.parts.regularization import (
    FisherLabel,
    Objectives,
    QuadraticPenalty,
    importances,
    log_likelihoods,
    measured_at_once,
)
from cambium.settings import Settings


class PenaltyMethod(NetMethod):
    class Settings(NetMethod.Settings):
        softmax: Softmax = "current"
        strength: NonNegativeFloat = 1.0
        """λ, the weight of the penalty."""

    forgets = True  # the heads of different stages never meet, so only a known task is safe
    settings: Settings

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.anchor = QuadraticPenalty()

    @property
    def weights(self) -> Named:
        return {
            name: parameter.detach() for name, parameter in TrainableParts(self).trained.items()
        }

    def steps(self, stage: Stage, images: ImageSet, strength: float) -> Iterator[Step]:
        """Trains under the penalty. After each update it yields the gradient without it."""
        trainer, weights = self.trainer(stage), self.weights
        for batch in trainer.batches(images.augmented()):
            gradients = trainer.gradients(self.plain_loss, batch)
            trainer.apply(self.anchor.penalised(gradients, weights, strength))
            yield Step(trainer.epoch, batch, gradients)

    def likelihoods(self, batch: Batch, which: FisherLabel = "true") -> Iterator[Tensor]:
        logits = self.competing(self.logits(batch.pixels), batch.labels)
        return log_likelihoods(logits, batch.labels, which)

    def importances(
        self, objectives: Objectives, batches: Iterator[Batch], power: Literal[1, 2] = 2
    ) -> Named:
        with kernels.computing_in(self.engine.hardware.training_dtype):
            return importances(self, objectives, batches, power)


class Sampled(Settings):
    importance_images: PositiveInt | None = None
    """How many of a stage's images the importances are measured on; by default all."""

    def batches(self, engine: Engine, images: ImageSet) -> Iterator[Batch]:
        """Unaugmented, as the importances are measured on them."""
        count = min(len(images), self.importance_images or len(images))
        chosen = images.subset(engine.rng("importance").permutation(len(images))[:count])
        size = measured_at_once(images.view.channels * images.view.size**2, engine.device)
        with progress.bar("Importance", count, engine.progress) as advance:
            for batch in engine.loader(chosen)(engine.shuffled(count, size, "importance")):
                yield batch
                advance(len(batch))
