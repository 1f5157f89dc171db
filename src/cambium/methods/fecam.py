"""FeCAM: the nearest class mean in each class's own Mahalanobis distance.

Goswami, Liu, Twardowski and van de Weijer, "FeCAM: Exploiting the Heterogeneity of Class
Distributions in Exemplar-Free Continual Learning", NeurIPS 2023; as PILOT has it for a ViT.
"""

from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.heads.base import Head
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register
from cambium.nets import onednn
from cambium.parts.alignment import ClassGaussians


class FeCAMHead(Head):
    """The negative Mahalanobis distance of a unit feature to each class's unit mean."""

    class Settings(Head.Settings):
        shrinkage: PositiveFloat = 100.0
        """Added to the diagonal of each covariance S."""
        correlation: Literal["rows", "entries"] = "rows"
        """PILOT correlates the `rows` of S. `entries` is the usual S_ij / √(S_ii S_jj)."""

    settings: Settings

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.classes = ClassGaussians(width)
        self.total = 0
        self.stage = -1
        self._metrics: dict[int, tuple[Tensor, Tensor]] = {}

    def grow(self, classes: int) -> None:
        self.total = classes
        self.stage += 1

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        self.classes.add(features, labels, self.stage)
        for label in np.unique(labels).tolist():
            self._metrics.pop(label, None)

    def forward(self, features: Tensor) -> Tensor:
        unit = F.normalize(features)
        distances = []
        for mean, precision in map(self._metric, range(self.total)):
            away = unit - mean
            distances.append((onednn.product(away, precision.T) * away).sum(1))
        return -torch.stack(distances, 1)

    def _metric(self, label: int) -> tuple[Tensor, Tensor]:
        """Return a class's unit mean and inverse correlations, which are computed once."""
        if label not in self._metrics:
            mean, shrunk = self.classes.moments(label)
            shrunk.diagonal().add_(self.settings.shrinkage)
            if self.settings.correlation == "rows":
                matrix = torch.corrcoef(shrunk)  # singular, since it centres the rows
            else:
                matrix = shrunk / torch.outer(shrunk.diagonal(), shrunk.diagonal()).sqrt()
            precision = torch.linalg.pinv(matrix, hermitian=True).to(self.device)
            self._metrics[label] = F.normalize(mean, dim=0).to(self.device), precision
        return self._metrics[label]


@register("fecam")
class FeCAM(AdaptedMethod):
    """Adapts in the first stage; then class means, each under its own covariance."""

    class Settings(FeCAMHead.Settings, AdaptedMethod.Settings):
        pass

    head_class = FeCAMHead
