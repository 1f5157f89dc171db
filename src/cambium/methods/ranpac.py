"""RanPAC: adapt in the first stage, then ridge regression on random features.

McDonnell, Gong, Parvaneh, Abbasnejad and van den Hengel, "RanPAC: Random Projections and
Pre-trained Models for Continual Learning", arXiv 2307.02251.
"""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.methods.analytic import RidgeMethod
from cambium.methods.registry import register
from cambium.parts.ridge import RidgeSums, best_ridge


@register("ranpac")
class RanPAC(RidgeMethod):
    """Adapts in the first stage; then ridge regression on random features."""

    class Settings(RidgeMethod.Settings):
        ridge: PositiveFloat | None = None
        """λ. If not given, each stage chooses a power of ten on its own images."""
        fitted_share: float = Field(0.8, gt=0, lt=1)
        """The share of those images that a candidate is fitted to; the others judge it."""

    ridge: Tensor

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.sums = RidgeSums(self.lift.width)
        self.register_buffer("ridge", torch.tensor(settings.ridge or 1.0))

    def fit(self, features: Tensor, stage: Stage) -> None:
        labels = stage.images.labels
        self.sums.grow(stage.total)
        self.sums.add(self.lift, features, labels)
        fitted = int(self.settings.fitted_share * len(labels))
        if fitted and not self.settings.ridge:
            order = self.engine.rng("ridge").permutation(len(labels))
            lifted = torch.cat([*self.lift.in_blocks(features[order])])
            self.ridge.fill_(best_ridge(lifted, labels[order], fitted))
        self.weight.copy_(self.sums.solve(float(self.ridge)))
