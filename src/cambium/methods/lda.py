"""Linear discriminant analysis on a frozen backbone, from sums alone.

Hayes and Kanan, "Lifelong Machine Learning with Deep Streaming Linear Discriminant Analysis",
arXiv 1909.01520. Their running covariance depends on the order of the examples; sums do not.
Classes have equal priors, so one with few images is not crowded out.
"""

import torch
from pydantic import Field
from torch import Tensor

from cambium.methods.base import Inputs, Method, Scores
from cambium.methods.registry import register
from cambium.methods.statistical import StatisticalMethod
from cambium.nets import onednn
from cambium.parts.statistics import oas_shrinkage, shrunk


@register("lda")
class LDA(StatisticalMethod):
    """Class means and one shared, shrunk covariance, on a frozen backbone."""

    class Settings(Method.Settings):
        shrinkage: float | None = Field(None, ge=1e-9, le=1)
        """The weight of the identity in the covariance; chosen from the data if not given."""

    settings: Settings

    def derive(self) -> dict[str, Tensor]:
        # z_c = (x - m)ᵀ Σ⁻¹ (μ_c - m) - ½ (μ_c - m)ᵀ Σ⁻¹ (μ_c - m). The centre m shifts all
        # scores alike, and keeps the weights small enough for float32.
        statistics, means = self.statistics, self.statistics.means
        centre, degrees = means.mean(0), statistics.degrees_of_freedom
        covariance = statistics.covariance
        shrinkage = self.settings.shrinkage or oas_shrinkage(covariance, degrees)
        factor = torch.linalg.cholesky(shrunk(covariance, shrinkage).mT)  # LAPACK's layout
        weight = torch.cholesky_solve((means - centre).T, factor).T
        return {"weight": weight, "bias": -(weight * (means + centre)).sum(1) / 2}

    def forward(self, inputs: Inputs) -> Scores:
        head = self.derived
        return {"head": onednn.growing_product(inputs["features"], head["weight"].T) + head["bias"]}
