"""SimpleCIL: the nearest class mean by cosine, on a frozen backbone.

Zhou, Cai, Ye, Zhan and Liu, "Revisiting Class-Incremental Learning with Pre-Trained Models:
Generalizability and Adaptivity are All You Need", arXiv 2303.07338.
"""

from cambium.heads.nearest_mean import NearestMeanHead
from cambium.methods.base.frozen import FrozenMethod
from cambium.methods.base.registry import register


@register("simplecil")
class SimpleCIL(FrozenMethod):
    """The nearest class mean by cosine, on a frozen backbone."""

    head_class = NearestMeanHead
