"""Real-DEEL's entry to the CVPR 2021 continual learning challenge.

Dark replay on a balanced reservoir, with two additions that need to know the stages. The entry
trains from scratch. On a pre-trained net the defaults also replay the stored labels, as DER++ does.
https://github.com/mostafaelaraby/Real-DEEL-Dark-Experience
"""

import math

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.methods.base.registry import register
from cambium.methods.base.replay import ReplayMethod
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.methods.der_dark import DERPlusPlus, dark_replay_step, renew_stored_logits
from cambium.parts.bias_correction import CorrectedHead, fit_bias_correction
from cambium.parts.memory import Policy


@register("real-deel")
class RealDEEL(ReplayMethod):
    """Dark replay that ends a stage when the replay stops improving, and calibrates at the end."""

    class Settings(DERPlusPlus.Settings):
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

    needs = ReplayMethod.needs | {"boundaries", "plan"}
    from_scratch = AS_PUBLISHED | {
        "lr": 3.4e-4,
        "optimizer": "adam",
        "alpha": 1.2,
        "beta": 0.0,
        "least_crop": None,
    }
    settings: Settings
    head: CorrectedHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine, CorrectedHead(engine.backbone.width))

    def learn(self, stage: Stage) -> None:
        renew_stored_logits(self, self.start_stage(stage))
        share = self.settings.smoothing
        smoothed = 0.0
        least = math.inf
        waited = 0
        for batch in self.trainer.batches(stage.images):
            dark = dark_replay_step(self, self.settings, batch).get("dark")
            if dark is None or not stage.index:
                continue
            smoothed = share * float(dark) + (1 - share) * (smoothed or float(dark))
            if self.trainer.epoch:
                waited = 0 if smoothed < least else waited + 1
                least = min(least, smoothed)
                if waited > self.settings.patience:
                    break
        if stage.plan and stage.index + 1 == stage.plan.stages and len(self.memory):
            self._calibrate()

    def observe(self, batch: Batch) -> None:
        dark_replay_step(self, self.settings, batch)

    def _calibrate(self) -> None:
        """Fit each class's scale and shift. Each stored image goes through the net only once."""
        settings = self.settings
        labels = self.memory.tensors["labels"][: len(self.memory)]
        training = Training(
            epochs=settings.calibration_epochs,
            batch_size=settings.batch_size,
            optimizer="adam",
            lr=settings.calibration_lr,
        )
        batch = Batch(self.memory_logits(), labels.to(self.engine.device))
        fit_bias_correction(self.engine, self.head, batch, training, "calibrate", per_class=True)
