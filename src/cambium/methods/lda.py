"""Linear discriminant analysis on a frozen backbone, from sums alone.

Hayes and Kanan, "Lifelong Machine Learning with Deep Streaming Linear Discriminant Analysis",
arXiv 1909.01520. Their running covariance depends on the order of the examples; sums do not.
Classes have equal priors, so one with few images is not crowded out.
"""

import torch
from pydantic import Field

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.methods.base import Inputs, Method, Scores
from cambium.methods.registry import register
from cambium.parts.heads import LinearHead
from cambium.parts.statistics import ClassStatistics, oas_shrinkage, shrunk


@register("lda")
class LDA(Method):
    """Class means and one shared, shrunk covariance, on a frozen backbone."""

    class Settings(Method.Settings):
        shrinkage: float | None = Field(None, ge=1e-9, le=1)
        """The weight of the identity in the covariance; chosen from the data if not given."""

    offers = frozenset({"order-independence"})
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.statistics = ClassStatistics(engine.backbone.width, pooled=True)
        self.head = LinearHead(engine.backbone.width)

    def grow(self, layout: Layout) -> None:
        self.statistics.grow(layout.total)
        self.head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        statistics = self.statistics
        statistics.add(self.engine.features(stage.images), stage.images.labels)
        covariance, means = statistics.covariance, statistics.means
        shrinkage = self.settings.shrinkage or oas_shrinkage(
            covariance, statistics.degrees_of_freedom
        )
        # z_c = (x - m)ᵀ Σ⁻¹ (μ_c - m) - ½ (μ_c - m)ᵀ Σ⁻¹ (μ_c - m). The centre m shifts all
        # scores alike, and keeps the weights small enough for float32.
        centre = means.mean(0)
        factor = torch.linalg.cholesky(shrunk(covariance, shrinkage))
        weight = torch.cholesky_solve((means - centre).T, factor).T
        bias = -(weight * (means + centre)).sum(1) / 2
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(inputs["features"])}
