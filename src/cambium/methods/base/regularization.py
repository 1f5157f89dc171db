"""The base class of the methods that hold important weights in place by a quadratic penalty."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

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
    """A net under a quadratic penalty. A subclass measures the importances and sets `anchor`."""

    class Settings(NetMethod.Settings):
        softmax: Softmax = "current"
        strength: NonNegativeFloat = 1.0
        """λ, the weight of the penalty."""

    offers = frozenset({"online-scoring"})
    forgets = True  # the heads of different stages never meet, so only a known task is safe
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.anchor = QuadraticPenalty()

    @property
    def weights(self) -> Named:
        """The trained parameters by name, detached."""
        return {
            name: parameter.detach() for name, parameter in TrainableParts(self).trained.items()
        }

    def penalised_steps(self, stage: Stage, images: ImageSet, strength: float) -> Iterator[Step]:
        """Train under the penalty. After each update, yield the gradient without the penalty."""
        trainer = self.trainer(stage)
        weights = self.weights
        for batch in trainer.batches(images.augmented()):
            gradients = trainer.gradients(self.plain_loss, batch)
            trainer.apply(self.anchor.penalised(gradients, weights, strength))
            yield Step(trainer.epoch, batch, gradients)

    def fit_penalised(self, stage: Stage, strength: float) -> None:
        """Train on the stage's images under the penalty, and leave other stages' heads alone."""
        with self.sparing_other_heads(stage):
            deque(self.penalised_steps(stage, stage.images, strength), maxlen=0)

    def fisher_information(self, batches: Iterable[Batch], label: FisherLabel) -> Named:
        """Return the diagonal of the Fisher information, as a mean over these batches' images."""

        def objectives(batch: Batch) -> Iterator[Tensor]:
            logits = self.mask_other_stages(self.logits(batch.pixels), batch.labels)
            return log_likelihoods(logits, batch.labels, label)

        return self.importances(objectives, batches, power=2)

    def importances(
        self, objectives: Objectives, batches: Iterable[Batch], power: Literal[1, 2]
    ) -> Named:
        """Return the mean of |∂ objective / ∂θ|^power, computed in the precision of training."""
        with kernels.computing_in(self.engine.hardware.training_dtype):
            return importances(self, objectives, batches, power)


class ImportanceSettings(Settings):
    """Settings of a method that measures importances after each stage."""

    importance_images: PositiveInt | None = None
    """How many of a stage's images the importances are measured on; by default all."""

    def batches(self, engine: Engine, images: ImageSet) -> Iterator[Batch]:
        """Yield the unaugmented batches that the importances are measured on."""
        count = min(len(images), self.importance_images or len(images))
        chosen = images.subset(engine.rng("importance").permutation(len(images))[:count])
        size = measured_at_once(images.view.channels * images.view.size**2, engine.device)
        with progress.bar("Importance", count, engine.progress) as advance:
            for batch in engine.loader(chosen)(engine.shuffled(count, size, "importance")):
                yield batch
                advance(len(batch))
