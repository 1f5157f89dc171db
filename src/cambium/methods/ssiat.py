"""SSIAT: one adapter is tuned in every stage, and the old classes' means follow its drift.

Tan, Zhou, Xiang, Wang, Wu and Li, "Semantically-Shifted Incremental Adapter-Tuning is A Continual
ViTransformer", arXiv 2403.19979.
"""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.parts.adapters import Adapters, AdapterSettings


@register("ssiat")
class SSIAT(AlignedMethod):
    """Tunes one adapter throughout, moves old means with it, and aligns a cosine head."""

    class Settings(AdapterSettings, AlignedMethod.Settings):
        epochs: NonNegativeInt = 10
        first_epochs: NonNegativeInt | None = 20
        batch_size: PositiveInt = 48
        schedule: Schedule = "cosine"
        head: Literal["linear", "cosine"] = "cosine"
        align_epochs: NonNegativeInt = 5
        age_shrink: float = Field(0.1, ge=0, lt=1)
        jitter: NonNegativeFloat = 1e-3
        drift_radius: PositiveFloat | None = 4.0

    needs = AlignedMethod.needs | {"vit"}

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = Adapters.from_settings(engine.backbone, settings)

    def learn(self, stage: Stage) -> None:
        before = self.features_before_tuning(stage)
        # The same adapter goes on training, with no penalty on its change.
        with self.training_present_rows(stage):
            self.trainer(stage).fit(self.local_loss(stage), stage.images.augmented())
        # The semantic shift: old means move as the nearby features of this stage have moved.
        self.update_gaussians(stage, before)
        self.align_head(stage)
