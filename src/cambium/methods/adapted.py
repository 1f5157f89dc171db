"""Any adaptation in the first stage, under a head that is derived from class statistics."""

from typing import Literal

from cambium.heads.base import Head
from cambium.heads.nearest_mean import LDAHead, NearestMeanHead, WhitenedCosineHead
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register

HEADS: dict[str, type[Head]] = {
    "whitened-cosine": WhitenedCosineHead,
    "lda": LDAHead,
    "simplecil": NearestMeanHead,
}


@register("adapted")
class Adapted(AdaptedMethod):
    """Adapts in the first stage; then `whitened-cosine`, `lda` or `simplecil`."""

    class Settings(AdaptedMethod.Settings, WhitenedCosineHead.Settings):
        head: Literal["whitened-cosine", "lda", "simplecil"] = "whitened-cosine"
        """The method whose head gets the adapted features."""

    settings: Settings

    def build_head(self, width: int) -> Head:
        return HEADS[self.settings.head](width, self.settings)
