"""AnaCP: ridge regression onto class targets that are spread apart, and a second one to classify.

Momeni, Xiao and Liu, "AnaCP: Toward Upper-Bound Continual Learning via Analytic Contrastive
Projection", arXiv 2511.13880.
"""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.optimising import Optimizer
from cambium.heads.base import Head
from cambium.heads.ridge import RandomFeatures, RidgeSums, Width
from cambium.heads.statistics import ClassStatistics
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register
from cambium.parts.first_stage import AdaptationKind, TuningHead

JITTER = 1e-4  # on the diagonal of the covariance


class AnaCPHead(Head):
    """Regressions from random features onto spread targets, and one from those to the classes."""

    class Settings(Head.Settings):
        width: Width = 5000
        """The number of random features in each regression."""
        heads: PositiveInt = 3
        """Projections, whose unit outputs are averaged."""
        ridge: PositiveFloat = 100.0
        """λ, the penalty in every regression."""
        samples: PositiveInt = 100
        """Features drawn for each class, to fit the classifier to."""

    projections: Tensor
    """(heads, width, classes): from random features to the shares of each class's target."""
    targets: Tensor
    weight: Tensor
    settings: Settings

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.statistics = ClassStatistics(self.width, pooled=True)
        self.projection = RandomFeatures(width, settings.width, F.gelu)
        lifts = (RandomFeatures(width, settings.width, F.gelu) for _ in range(settings.heads))
        self.lifts: Any = nn.ModuleList(lifts)
        """Each projection's random features. `projection` has the classifier's."""
        self.sums: Any = nn.ModuleList(RidgeSums(settings.width) for _ in self.lifts)

    def grow(self, classes: int) -> None:
        width = self.settings.width
        for part in (self.statistics, *self.sums):
            part.grow(classes)
        self.register_buffer("projections", torch.zeros(len(self.sums), width, classes))
        self.register_buffer("targets", torch.zeros(classes, self.width))
        self.register_buffer("weight", torch.zeros(width, classes))

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        settings = self.settings
        unit = F.normalize(features)
        self.statistics.add(unit, labels)
        variances, axes = torch.linalg.eigh(self.statistics.covariance)
        deviations = (variances + JITTER).sqrt()
        means = self.statistics.means
        self.targets.copy_(spread_apart(means, axes / deviations @ axes.T))
        for projection, lift, sums in zip(self.projections, self.lifts, self.sums, strict=True):
            sums.add(lift, unit, labels)
            projection.copy_(sums.solve(settings.ridge))
        classes = torch.arange(len(means)).repeat_interleave(settings.samples)
        root = (axes * deviations @ axes.T).float()
        drawn = means.float()[classes] + torch.randn(len(classes), self.width) @ root
        replay = RidgeSums(settings.width, len(means))
        replay.add(self.projection, self._projected(drawn.to(self.device)), classes.numpy())
        self.weight.copy_(replay.solve(settings.ridge))

    def forward(self, features: Tensor) -> Tensor:
        return self.projection.through(self._projected(F.normalize(features)), self.weight)

    def _projected(self, unit: Tensor) -> Tensor:
        heads = zip(self.lifts, self.projections, strict=True)
        outputs = [F.normalize(lift.through(unit, each) @ self.targets) for lift, each in heads]
        return torch.stack(outputs).mean(0)


@register("anacp")
class AnaCP(AdaptedMethod):
    """Adapts in the first stage; then an analytic contrastive projection and classifier."""

    class Settings(AnaCPHead.Settings, AdaptedMethod.Settings):
        adaptation: AdaptationKind = "mlp-lora"
        tuning_head: TuningHead = "linear"
        head_lr_scale: PositiveFloat = 10.0
        optimizer: Optimizer = "adam"
        lr: PositiveFloat = 1e-4
        weight_decay: NonNegativeFloat = 0.0
        schedule: Literal["constant", "step", "cosine"] = "constant"
        epochs: NonNegativeInt = 10
        batch_size: PositiveInt = 128

    head_class = AnaCPHead


def spread_apart(means: Tensor, whitening: Tensor) -> Tensor:
    """Return the unit rows of U (S + I) Vᵀ W + μ̄, where (μ - μ̄) W = U S Vᵀ."""
    centre = means.mean(0)
    left, values, right = torch.linalg.svd((means - centre) @ whitening, full_matrices=False)
    values = values + (values > 1e-8)  # centring leaves one direction to chance
    return F.normalize(left * values @ right @ whitening + centre)
