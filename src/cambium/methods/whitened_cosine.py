"""Our own, and the default: the nearest class mean by cosine, in the space that LDA whitens."""

from cambium.heads.nearest_mean import WhitenedCosineHead
from cambium.methods.base.frozen import FrozenMethod
from cambium.methods.base.registry import register


@register("whitened-cosine")
class WhitenedCosine(FrozenMethod):
    """The nearest whitened class mean by cosine, fair to classes with few photos."""

    head_class = WhitenedCosineHead
