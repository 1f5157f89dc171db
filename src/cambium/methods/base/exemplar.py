"""What the exemplar methods share: a memory, its budget, and the nearest mean beside the head."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import StagedTraining
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import Tuning
from cambium.parts.exemplars import Budget, Exemplars


class RehearsalMethod(Method):
    """Its `head` reads the features of all its encoders side by side."""

    class Settings(Budget, Tuning, StagedTraining, Method.Settings):
        lr: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 2e-4
        first_weight_decay: NonNegativeFloat | None = 5e-4

    needs = frozenset[Need]({"boundaries", "stored-images"})
    from_scratch: ClassVar[Mapping[str, Any]] = NetMethod.from_scratch
    head: Any

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = Exemplars(settings)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        self.memory.check(stage)

    def forward(self, inputs: Inputs) -> Scores:
        features = torch.cat(list(inputs.values()), 1)
        return {"head": self.head(features), "nearest-mean": self.memory(features)}


class ExemplarNet(RehearsalMethod, NetMethod):
    """One net, trained on each stage's images together with the exemplars."""

    class Settings(RehearsalMethod.Settings, NetMethod.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        softmax: Literal["seen"] = "seen"

    settings: Settings
