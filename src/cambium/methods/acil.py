"""ACIL: ridge regression on random features, which equals its joint solution in any order.

Zhuang, Weng, Wei, Xie, Toh and Lin, "ACIL: Analytic Class-Incremental Learning with Absolute
Memorization and Privacy Protection", NeurIPS 2022. The authors update the inverse batch by batch;
summing, and solving once a stage, gives the same weights.
"""

from typing import Self

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from cambium.errors import UnsuitableError
from cambium.heads.ridge import RandomFeatureHead, RidgeSums, Width
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register
from cambium.parts.first_stage import AdaptationKind


class ACILHead(RandomFeatureHead):
    """Ridge regression with a fixed penalty. Its state is sums, so it merges and removes."""

    class Settings(RandomFeatureHead.Settings):
        width: Width | None = 8192
        ridge: PositiveFloat = 0.1
        """λ, the penalty on the weights."""

    settings: Settings

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings, uniform=True)
        self.sums = RidgeSums(self.projection.width)

    def grow(self, classes: int) -> None:
        super().grow(classes)
        self.sums.grow(classes)

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        self.sums.add(self.projection, features, labels)
        self._solve()

    def remove(self, features: Tensor, labels: np.ndarray) -> None:
        self.sums.add(self.projection, features, labels, sign=-1)
        self._solve()

    def keep_classes(self, labels: Tensor) -> None:
        self.sums.tensors["sums"] = self.sums.tensors["sums"][labels]
        self.weight = self.weight[:, labels]

    def merge(self, other: Self, labels: Tensor) -> None:
        if not torch.allclose(self.projection.matrix.cpu(), other.projection.matrix.cpu()):
            raise UnsuitableError("The models have different random features: give one --seed.")
        self.sums.tensors["gram"] += other.sums.tensors["gram"]
        self.sums.tensors["sums"].index_add_(0, labels, other.sums.tensors["sums"])
        self._solve()

    def _solve(self) -> None:
        self.weight.copy_(self.sums.solve(self.settings.ridge))


@register("acil")
class ACIL(AdaptedMethod):
    """Ridge regression on random features of a frozen backbone, with a fixed penalty."""

    class Settings(ACILHead.Settings, AdaptedMethod.Settings):
        adaptation: AdaptationKind = "none"

    head_class = ACILHead
