"""RanPAC: adapt in the first stage, then ridge regression on random features.

McDonnell, Gong, Parvaneh, Abbasnejad and van den Hengel, "RanPAC: Random Projections and
Pre-trained Models for Continual Learning", arXiv 2307.02251.
"""

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from cambium.data.stage import Stage
from cambium.heads.ridge import RandomFeatureHead, RidgeSums, best_ridge
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register


class RanPACHead(RandomFeatureHead):
    """Ridge regression whose penalty each stage may choose anew."""

    class Settings(RandomFeatureHead.Settings):
        ridge: PositiveFloat | None = None
        """λ. If not given, each stage chooses a power of ten on its own images."""
        fitted_share: float = Field(0.8, gt=0, lt=1)
        """The share of those images that a candidate is fitted to; the others judge it."""

    ridge: Tensor
    settings: Settings

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.sums = RidgeSums(self.projection.width)
        self.register_buffer("ridge", torch.tensor(settings.ridge or 1.0))

    def choose_ridge(self, features: Tensor, labels: np.ndarray) -> None:
        """Fit each candidate to the first of these shuffled images, and judge it on the rest."""
        fitted = int(self.settings.fitted_share * len(labels))
        if fitted and not self.settings.ridge:
            projected = torch.cat([*self.projection.in_blocks(features)])
            self.ridge.fill_(best_ridge(projected, labels, fitted))

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        self.sums.grow(self.weight.shape[1])
        self.sums.add(self.projection, features, labels)
        self.weight.copy_(self.sums.solve(float(self.ridge)))


@register("ranpac")
class RanPAC(AdaptedMethod):
    """Adapts in the first stage; then ridge regression on random features."""

    class Settings(RanPACHead.Settings, AdaptedMethod.Settings):
        pass

    head_class = RanPACHead
    head: RanPACHead

    def learn(self, stage: Stage) -> None:
        self.adapt(stage)
        features = self.encode(stage.images)
        labels = stage.images.labels
        order = self.engine.rng("ridge").permutation(len(labels))
        self.head.choose_ridge(features[order], labels[order])
        self.head.add(features, labels)
