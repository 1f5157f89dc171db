"""FeCAM: the nearest class mean in each class's own Mahalanobis distance.

Goswami, Liu, Twardowski and van de Weijer, "FeCAM: Exploiting the Heterogeneity of Class
Distributions in Exemplar-Free Continual Learning", NeurIPS 2023; as PILOT has it for a ViT.
"""

from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.methods.analytic import AnalyticMethod
from cambium.methods.registry import register
from cambium.nets import onednn
from cambium.parts.gaussians import ClassGaussians


@register("fecam")
class FeCAM(AnalyticMethod):
    """Adapts in the first stage; then class means, each under its own covariance."""

    class Settings(AnalyticMethod.Settings):
        shrinkage: PositiveFloat = 100.0
        """Added to the diagonal of each covariance S."""
        correlation: Literal["rows", "entries"] = "rows"
        """PILOT correlates the `rows` of S. `entries` is the usual S_ij / √(S_ii S_jj)."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.classes, self.total = ClassGaussians(self.width), 0
        self._metrics: dict[int, tuple[Tensor, Tensor]] = {}

    def grow(self, layout: Layout) -> None:
        self.total = layout.total

    def fit(self, features: Tensor, stage: Stage) -> None:
        self.classes.add(features, stage.images.labels, stage.index)
        self._metrics = {c: known for c, known in self._metrics.items() if c not in stage.present}

    def score(self, features: Tensor) -> Tensor:
        unit, distances = F.normalize(features), []
        for mean, precision in map(self._metric, range(self.total)):
            away = unit - mean
            distances.append((onednn.product(away, precision.T) * away).sum(1))
        return -torch.stack(distances, 1)

    def _metric(self, label: int) -> tuple[Tensor, Tensor]:
        """A class's unit mean and inverse correlations, which are computed once."""
        if label not in self._metrics:
            mean, shrunk = self.classes.moments(label)
            shrunk.diagonal().add_(self.settings.shrinkage)
            if self.settings.correlation == "rows":
                matrix = torch.corrcoef(shrunk)  # singular, since it centres the rows
            else:
                matrix = shrunk / torch.outer(shrunk.diagonal(), shrunk.diagonal()).sqrt()
            found = F.normalize(mean, dim=0), torch.linalg.pinv(matrix, hermitian=True)
            self._metrics[label] = found[0].to(self.engine.device), found[1].to(self.engine.device)
        return self._metrics[label]
