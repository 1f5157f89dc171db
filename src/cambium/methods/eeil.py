"""End-to-end incremental learning: cross-distillation, then a balanced fine-tuning.

Castro, Marín-Jiménez, Guil, Schmid and Alahari, "End-to-End Incremental Learning",
arXiv 1807.09536. `memory_size` is their static memory and `memory_per_class` their dynamic one.
"""

from dataclasses import replace

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import Named
from cambium.engine.optimising import Schedule
from cambium.engine.trainer import Trainer
from cambium.methods.base.exemplar import ExemplarNetMethod
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.parts.exemplars import Selector
from cambium.parts.losses import distillation_by_head

NOISE_DECAY = 0.55


@register("eeil")
class EEIL(ExemplarNetMethod):
    """Distils each old head with exemplars, then fine-tunes on a balanced set."""

    class Settings(ExemplarNetMethod.Settings):
        epochs: NonNegativeInt = 40
        weight_decay: NonNegativeFloat = 1e-4
        first_weight_decay: NonNegativeFloat | None = None
        schedule: Schedule = "step"
        milestones: tuple[NonNegativeInt, ...] = (10, 20, 30)
        selector: Selector = "nearest"
        balanced_epochs: NonNegativeInt = 30
        """Of the balanced fine-tuning; 0 leaves it out."""
        balanced_lr_share: PositiveFloat = 0.1
        """Its learning rate, as a share of `lr`."""
        distillation: NonNegativeFloat = 1.0
        """The weight of each head's distillation; 0 leaves it out."""
        temperature: PositiveFloat = 2.0
        """Softens both sides of it."""
        jitter: bool = True
        """Vary brightness and contrast, beside the view's crops and flips."""
        noise: NonNegativeFloat = 0.0
        """In epoch e, noise of deviation this / (1 + e)^0.55 joins the batch's summed gradient."""

    offers = frozenset({"online-scoring"})
    from_scratch = AS_PUBLISHED | {"lr": 0.1, "noise": 0.3}
    settings: Settings

    def learn(self, stage: Stage) -> None:
        settings = self.settings
        self._fit(self.trainer(stage), self.memory.with_stage(stage), self.totals[:-1])
        if stage.known and settings.balanced_epochs:
            stored = self.memory.images(stage.images.view)
            each = int(np.bincount(stored.labels).max())
            picks = np.concatenate(self.memory.select(stage.images, each, self.encode))
            lr = settings.lr * settings.balanced_lr_share
            trainer = self.trainer(stage, "balance", epochs=settings.balanced_epochs, lr=lr)
            # The new head is distilled too, lest it lose what only the dropped images taught it.
            self._fit(trainer, stage.images.subset(picks) + stored, self.totals, settings.epochs)
        self.memory.update(stage, self.encode)

    def _fit(self, trainer: Trainer, images: ImageSet, heads: list[int], past: int = 0) -> None:
        """Train one phase, after `past` epochs. `heads` ends the classes of each head to distil."""
        settings = self.settings
        teacher = self.teacher() if heads and settings.distillation else None

        def loss(batch: Batch) -> Named:
            logits = self.logits(batch.pixels)
            terms = {"ce": F.cross_entropy(logits, batch.labels)}
            if teacher:
                teacher_logits = teacher(batch.pixels)
                kd = distillation_by_head(logits, teacher_logits, heads, settings.temperature)
                terms["kd"] = settings.distillation * kd
            return terms

        for batch in trainer.batches(images.augmented(jitter=settings.jitter)):
            gradients = trainer.gradients(loss, batch)
            if settings.noise:  # as in the authors' code, whose epochs count from 1
                spread = settings.noise / (2 + past + trainer.epoch) ** NOISE_DECAY / len(batch)
                noisy = {n: g + spread * torch.randn_like(g) for n, g in gradients.tensors.items()}
                gradients = replace(gradients, tensors=noisy)
            trainer.apply(gradients)
