"""Bias correction: two numbers for each stage, fitted on a balanced set that training never saw.

Wu et al., "Large Scale Incremental Learning", arXiv 1905.13260.
"""

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.methods.base.exemplar import ExemplarNetMethod, weighted_distillation_loss
from cambium.methods.base.registry import register
from cambium.parts.bias_correction import CorrectedHead, fit_bias_correction
from cambium.parts.exemplars import rows_by_class


@register("bic")
class BiC(ExemplarNetMethod):
    """Distils with exemplars, then fits a scale and a shift of the new classes' logits."""

    class Settings(ExemplarNetMethod.Settings):
        temperature: PositiveFloat = 2.0
        """Softens both sides of the distillation."""
        held_out: float = Field(0.1, gt=0, lt=1)
        """The share of the exemplars, and as many images of each new class, kept for that fit."""
        correction_epochs: NonNegativeInt = 200
        """Passes over them."""
        shift_decay: NonNegativeFloat = 0.1
        """Adds this times shift² / 2 to that fit's loss."""

    settings: Settings
    head: CorrectedHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine, CorrectedHead(engine.backbone.width))

    def learn(self, stage: Stage) -> None:
        images = self.memory.with_stage(stage)
        held = self._held_out(stage, images)
        loss = weighted_distillation_loss(self, stage, self.settings.temperature)
        self.trainer(stage).fit(loss, images.subset(~held).augmented())
        if held.any():
            self._correct(stage, images.subset(held))
        self.memory.update(stage, self.encode)

    def _held_out(self, stage: Stage, images: ImageSet) -> np.ndarray:
        """Mark equally many of each class, but never its last. A fit needs old classes and new."""
        held = np.zeros(len(images), bool)
        rng = self.engine.rng("held out")
        each = max(1, round(self.settings.held_out * len(self.memory) / max(1, stage.known)))
        for rows in rows_by_class(images.labels):
            held[rng.permutation(rows)[: min(each, len(rows) - 1)]] = True
        return held & (len(set(images.labels[held] < stage.known)) == 2)

    def _correct(self, stage: Stage, images: ImageSet) -> None:
        logits = self.engine.as_batch(self.outputs(images), images)
        # Adam, since the slope by the scale grows with the logits, which differ from net to net.
        training = Training(
            epochs=self.settings.correction_epochs,
            batch_size=4096,
            optimizer="adam",
            schedule="cosine",
            lr=0.05,
        )
        decay = self.settings.shift_decay
        fit_bias_correction(
            self.engine, self.head, logits, training, "correct", stage.known, shift_decay=decay
        )
