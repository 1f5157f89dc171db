"""Our own: the whitened cosine on a ViT's last feature and the mean patches of earlier blocks.

The class token is trained to keep what told the pre-training classes apart. The patches of the
later blocks still hold much that it has dropped, and their means cost no further pass.
"""

from collections.abc import Mapping

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.encoders.image import EncoderSpec
from cambium.engine.optimising import Optimizer
from cambium.heads.base import Head
from cambium.heads.nearest_mean import WhitenedCosineHead
from cambium.methods.adapted import HEADS, Adapted
from cambium.methods.base.frozen import AdaptedMethod, FrozenMethod
from cambium.methods.base.registry import register
from cambium.parts.first_stage import AdaptationKind, Taps, TuningHead


@register("layered")
class Layered(FrozenMethod):
    """The whitened cosine on a frozen ViT's last feature and its later blocks' patches."""

    class Settings(Taps, WhitenedCosineHead.Settings):
        patch_blocks: NonNegativeInt = 5

    head_class = WhitenedCosineHead
    preprocess = "uncropped"
    settings: Settings

    def build_encoder(self) -> int:
        return self.settings.feature_width(self.engine.backbone)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.settings.encoder(self.engine.backbone)}


@register("layered-adapted")
class LayeredAdapted(AdaptedMethod):
    """`layered`, after a brief adaptation in the first stage."""

    class Settings(Adapted.Settings):
        patch_blocks: NonNegativeInt = 5
        adaptation: AdaptationKind = "ssf"
        tuning_head: TuningHead = "means"
        least_crop: float | None = Field(0.7, gt=0, le=1)
        epochs: NonNegativeInt = 2
        batch_size: PositiveInt = 16
        optimizer: Optimizer = "adamw"
        lr: PositiveFloat = 2e-3
        weight_decay: NonNegativeFloat = 0.0

    preprocess = "uncropped"
    settings: Settings

    def build_head(self, width: int) -> Head:
        return HEADS[self.settings.head](width, self.settings)
