"""ACIL: ridge regression on random features, which equals its joint solution in any order.

Zhuang, Weng, Wei, Xie, Toh and Lin, "ACIL: Analytic Class-Incremental Learning with Absolute
Memorization and Privacy Protection", NeurIPS 2022. The authors update the inverse batch by batch;
summing, and solving once a stage, gives the same weights.
"""

from typing import Any

from pydantic import PositiveFloat
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.methods.analytic import RidgeMethod
from cambium.methods.registry import register
from cambium.parts.first_stage import Kind
from cambium.parts.ridge import RidgeSums, Width


@register("acil")
class ACIL(RidgeMethod):
    """Ridge regression on random features of a frozen backbone, with a fixed penalty."""

    class Settings(RidgeMethod.Settings):
        adaptation: Kind = "none"
        width: Width | None = 8192
        ridge: PositiveFloat = 0.1
        """λ, the penalty on the weights."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine, uniform=True)
        self.sums = RidgeSums(self.lift.width)

    def fit(self, features: Tensor, stage: Stage) -> None:
        self.sums.grow(stage.total)
        self.sums.add(self.lift, features, stage.images.labels)
        self.weight.copy_(self.sums.solve(self.settings.ridge))
