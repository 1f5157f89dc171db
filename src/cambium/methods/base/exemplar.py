"""The base classes of the methods that keep exemplars, and score by their means beside a head."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Loss, Named
from cambium.engine.optimising import StagedTraining
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import Tuning
from cambium.parts.exemplars import Budget, Exemplars
from cambium.parts.head_init import ImprintableHead
from cambium.parts.losses import distillation


class ExemplarMethod(Method):
    """A method with exemplars and nets of its own. Its `head` reads all their features."""

    class Settings(Budget, Tuning, StagedTraining, Method.Settings):
        lr: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 2e-4
        first_weight_decay: NonNegativeFloat | None = 5e-4

    needs = frozenset[Need]({"boundaries", "stored-images"})
    from_scratch = NetMethod.from_scratch
    settings: Settings
    head: ImprintableHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = Exemplars(settings)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        self.memory.check(stage)

    def forward(self, inputs: Inputs) -> Scores:
        features = torch.cat(list(inputs.values()), 1)
        return {"head": self.head(features), "nearest-mean": self.memory(features)}


class ExemplarNetMethod(NetMethod):
    """A method with exemplars and one net, which is trained on them and on each stage's images."""

    class Settings(ExemplarMethod.Settings, NetMethod.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        softmax: Literal["seen"] = "seen"

    needs = ExemplarMethod.needs
    settings: Settings

    def __init__(
        self, settings: Settings, engine: Engine, head: ImprintableHead | None = None
    ) -> None:
        super().__init__(settings, engine, head)
        self.memory = Exemplars(settings)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        self.memory.check(stage)

    def forward(self, inputs: Inputs) -> Scores:
        return super().forward(inputs) | {"nearest-mean": self.memory(inputs["features"])}


def weighted_distillation_loss(method: NetMethod, stage: Stage, temperature: float) -> Loss:
    """Return (1 - λ) CE + λ KD, with λ = n / (n + m) for n old classes and m in the stage.

    The teacher is the method's net as it is now. BiC and WA both train by this loss.
    """
    old = slice(stage.known)
    share = stage.known / (stage.known + len(stage.present))
    teacher = method.teacher() if stage.known else None

    def loss(batch: Batch) -> Named:
        logits = method.logits(batch.pixels)
        terms = {"ce": (1 - share) * F.cross_entropy(logits, batch.labels)}
        if teacher:
            teacher_logits = teacher(batch.pixels)[:, old]
            terms["kd"] = share * distillation(logits[:, old], teacher_logits, temperature)
        return terms

    return loss
