"""Real-DEEL's entry to the CVPR 2021 continual learning challenge.

Dark replay on a balanced reservoir, with two additions that need to know the stages. The entry
trains from scratch. On a pre-trained net the defaults also replay the stored labels, as DER++ does.
https://github.com/mostafaelaraby/Real-DEEL-Dark-Experience
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.optimising import Training
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.methods.der_dark import DarkReplayPlusPlus
from cambium.parts.bias_correction import CorrectedHead, fit_bias_correction
from cambium.parts.memory import Policy


@register("real-deel")
class RealDEEL(DarkReplayPlusPlus):
    """Dark replay that ends a stage when the replay stops improving, and calibrates at the end."""

    class Settings(DarkReplayPlusPlus.Settings):
        epochs: NonNegativeInt = 7
        weight_decay: NonNegativeFloat = 1e-6
        memory_size: PositiveInt = 6000
        memory: Policy = "balanced"
        patience: NonNegativeInt = 45
        """Steps without a new least dark loss that end a later stage, from its second epoch."""
        smoothing: float = Field(0.04, gt=0, le=1)
        """The newest value's share in that loss."""
        calibration_epochs: NonNegativeInt = 2
        """Passes over the memory after the last stage, to fit each class's scale and shift."""
        calibration_lr: PositiveFloat = 0.1
        """Adam's rate in them."""

    needs = DarkReplayPlusPlus.needs | {"boundaries", "plan"}
    from_scratch: ClassVar[Mapping[str, Any]] = {
        **AS_PUBLISHED,
        "lr": 3.4e-4,
        "optimizer": "adam",
        "alpha": 1.2,
        "beta": 0.0,
        "least_crop": None,
    }
    settings: Settings
    head: CorrectedHead

    def new_head(self) -> CorrectedHead:
        return CorrectedHead(self.engine.backbone.width)

    def learn(self, stage: Stage) -> None:
        settings, self.updates = self.settings, self.trainer(stage, "stream")
        smoothed, least, waited = 0.0, math.inf, 0
        for batch in self.updates.batches(stage.images):
            if (dark := self.update(batch).get("dark")) is None or not stage.index:
                continue
            share = settings.smoothing
            smoothed = share * float(dark) + (1 - share) * (smoothed or float(dark))
            if self.updates.epoch:
                least, waited = min(least, smoothed), 0 if smoothed < least else waited + 1
                if waited > settings.patience:
                    break
        if stage.plan and stage.index + 1 == stage.plan.stages and len(self.memory):
            self._calibrate()

    def _calibrate(self) -> None:
        """The net is frozen, so each stored image goes through it once."""
        settings, device = self.settings, self.engine.device
        labels = self.memory.tensors["labels"][: len(self.memory)]
        training = Training(
            epochs=settings.calibration_epochs,
            batch_size=settings.batch_size,
            optimizer="adam",
            lr=settings.calibration_lr,
        )
        batch = Batch(self.stored_logits(), labels.to(device))
        fit_bias_correction(self.engine, self.head, batch, training, "calibrate", per_class=True)
