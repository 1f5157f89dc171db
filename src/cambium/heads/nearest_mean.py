"""Heads that score a feature against each class's mean: by cosine, by LDA, or by both."""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.heads.base import Head
from cambium.heads.statistics import StatisticsHead, oas_shrinkage, shrunk, whitening
from cambium.nets.onednn import growing_product
from cambium.parts.heads import cosine

LEAST_SIGNAL = 0.25  # of a mean's squared length: the noise's share is only an estimate


class NearestMeanHead(StatisticsHead):
    """The cosine to each class's mean."""

    class Settings(Head.Settings):
        scale: PositiveFloat = 20.0
        """Multiplies the cosines. It changes no prediction."""

    needs_covariance = False
    settings: Settings

    def derive(self) -> dict[str, Tensor]:
        return {"means": self.statistics.means}

    def forward(self, features: Tensor) -> Tensor:
        return self.settings.scale * cosine(features, self.derived["means"])


class LDAHead(StatisticsHead):
    """Linear discriminant analysis with a shrunk covariance, and equal priors.

    Equal priors keep a class with few images from being crowded out.
    """

    class Settings(Head.Settings):
        shrinkage: float | None = Field(None, ge=1e-9, le=1)
        """The weight of the identity in the covariance; chosen from the data if not given."""

    settings: Settings

    def derive(self) -> dict[str, Tensor]:
        # z_c = (x - m)ᵀ Σ⁻¹ (μ_c - m) - ½ (μ_c - m)ᵀ Σ⁻¹ (μ_c - m). The centre m shifts all
        # scores alike, and keeps the weights small enough for float32.
        means = self.statistics.means
        centre = means.mean(0)
        covariance = self.statistics.covariance
        degrees = self.statistics.degrees_of_freedom
        shrinkage = self.settings.shrinkage or oas_shrinkage(covariance, degrees)
        factor = torch.linalg.cholesky(shrunk(covariance, shrinkage).mT)  # LAPACK's layout
        weight = torch.cholesky_solve((means - centre).T, factor).T
        return {"weight": weight, "bias": -(weight * (means + centre)).sum(1) / 2}

    def forward(self, features: Tensor) -> Tensor:
        return growing_product(features, self.derived["weight"].T) + self.derived["bias"]


class WhitenedCosineHead(StatisticsHead):
    """The cosine to each class's mean, in the space that LDA whitens.

    A mean of n photos carries noise of its own, which lengthens it and so lowers its cosine with
    every photo. Dividing by the length that it would have without that noise puts a class of three
    photos on a level with one of five hundred.
    """

    class Settings(NearestMeanHead.Settings, LDAHead.Settings):
        pass

    feature_dtype = torch.float16
    settings: Settings

    def derive(self) -> dict[str, Tensor]:
        statistics = self.statistics
        means = statistics.sums.float().div_(statistics.counts[:, None])
        matrix, variance = whitening(statistics, self.settings.shrinkage)
        # The origin counts as one more class, so that a lone class has a direction too.
        centre = means.sum(0) / (len(means) + 1)
        rows = growing_product(means.sub_(centre), matrix)
        squared = rows.norm(dim=1) ** 2
        signal = torch.maximum(squared - variance / statistics.counts, LEAST_SIGNAL * squared)
        rows /= signal.sqrt().clamp(min=1e-12)[:, None]
        return {"centre": centre, "whitening": matrix, "rows": rows}

    def forward(self, features: Tensor) -> Tensor:
        derived = self.derived
        whitened = growing_product(features - derived["centre"], derived["whitening"])
        directions = self.settings.scale * F.normalize(whitened)
        return growing_product(directions, derived["rows"].T)
