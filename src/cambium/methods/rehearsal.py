"""What the exemplar methods share: a memory, its budget, and the nearest mean beside the head."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import StagedTraining
from cambium.methods.base import Inputs, Method, Need, Scores
from cambium.parts.exemplars import Budget, Exemplars


class RehearsalMethod(Method):
    """Its `head` reads the features of all its encoders side by side."""

    class Settings(Budget, StagedTraining, Method.Settings):
        lr: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 2e-4
        first_weight_decay: NonNegativeFloat | None = 5e-4

    needs = frozenset[Need]({"boundaries", "stored-images"})
    head: nn.Module

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = Exemplars(settings)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        self.memory.budget.quota(stage.plan.classes if stage.plan else stage.total)
        self.memory.budget.quota(stage.total)

    def forward(self, inputs: Inputs) -> Scores:
        features = torch.cat(list(inputs.values()), 1)
        return {"head": self.head(features), "nearest-mean": self.memory(features)}
