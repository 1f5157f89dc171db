"""SLCA: the whole net learns slowly, and the head is aligned after each stage.

Zhang, Wang, Kang, Chen and Wei, "SLCA: Slow Learner with Classifier Alignment for Continual
Learning on a Pre-trained Model", arXiv 2303.05118.
"""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED


@register("slca")
class SLCA(AlignedMethod):
    """Tunes the whole net slowly, then aligns the head on class Gaussians."""

    class Settings(AlignedMethod.Settings):
        batch_size: PositiveInt = 64
        net_lr_scale: NonNegativeFloat = 0.01
        schedule: Schedule = "step"
        milestones: tuple[NonNegativeInt, ...] = (18,)
        align_epochs: NonNegativeInt = 3
        keep_aligned: bool = False
        age_shrink: float = Field(0.1, ge=0, lt=1)
        logit_norm: PositiveFloat | None = 0.1

    from_scratch = AS_PUBLISHED | {"net_lr_scale": 1.0}

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy(only=lambda name: settings.net_lr_scale > 0)

    def learn(self, stage: Stage) -> None:
        before = self.features_before_tuning(stage)
        # The slow learner: the net trains at `net_lr_scale` times the head's rate.
        with self.training_present_rows(stage):
            self.trainer(stage).fit(self.local_loss(stage), stage.images.augmented())
        # Classifier alignment: a copy of the head trains on all classes, with normalised logits.
        self.update_gaussians(stage, before)
        self.align_head(stage)
