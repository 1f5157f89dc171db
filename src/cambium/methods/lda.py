"""Linear discriminant analysis on a frozen backbone, from sums alone.

Hayes and Kanan, "Lifelong Machine Learning with Deep Streaming Linear Discriminant Analysis",
arXiv 1909.01520. Their running covariance depends on the order of the examples; sums do not.
"""

from cambium.heads.nearest_mean import LDAHead
from cambium.methods.base.frozen import FrozenMethod
from cambium.methods.base.registry import register


@register("lda")
class LDA(FrozenMethod):
    """Class means and one shared, shrunk covariance, on a frozen backbone."""

    head_class = LDAHead
