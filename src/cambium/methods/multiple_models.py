"""Multiple models: a net of its own for each stage, frozen afterwards."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import StagedTraining
from cambium.engine.trainer import Trainer
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.method import Inputs, Method, Scores
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import Tuning, require_learnable
from cambium.parts.heads import LinearHead
from cambium.parts.losses import local_cross_entropy


class Expert(nn.Module):
    """The net and the head of one stage."""

    absent: Tensor
    """True for the classes that its stage did not have."""

    def __init__(self, engine: Engine, classes: int) -> None:
        super().__init__()
        self.net = engine.backbone.trainable_copy()
        self.head = LinearHead(engine.backbone.width, classes)
        self.register_buffer("absent", torch.ones(classes, dtype=torch.bool))


@register("multiple-models")
class MultipleModels(Method):
    """Trains a new net for each stage. The most confident one decides."""

    class Settings(Tuning, StagedTraining, Method.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        lr: PositiveFloat = 1e-3
        compare: Literal["logits", "probabilities"] = "logits"
        """What the nets are compared by. A net of one class always has the probability 1."""

    needs = NetMethod.needs
    from_scratch = NetMethod.from_scratch
    forgets = True  # each net stays as it is, but nothing teaches it to yield to another
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.experts: Any = nn.ModuleList()

    def check(self, stage: Stage) -> None:
        super().check(stage)
        require_learnable(self.name, stage, self.settings.head_start == "means")

    def grow(self, layout: Layout) -> None:
        self.experts.requires_grad_(False).append(Expert(self.engine, layout.total))

    def learn(self, stage: Stage) -> None:
        expert = self.experts[-1]
        present = stage.present
        expert.absent[present] = False
        self.settings.start_rows(expert.head, stage.images, 0, self.engine.features)

        def loss(batch: Batch) -> dict[str, Tensor]:
            logits = expert.head(expert.net(batch.pixels))
            return {"ce": local_cross_entropy(logits, batch.labels, present)}

        trainer = Trainer(self.engine, expert, self.settings.at(stage.index))
        trainer.fit(loss, stage.images.augmented())

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {f"stage {index}": expert.net for index, expert in enumerate(self.experts)}

    def forward(self, inputs: Inputs) -> Scores:
        total = len(self.experts[-1].absent)
        answers = []
        for expert, features in zip(self.experts, inputs.values(), strict=True):
            scores = expert.head(features).masked_fill(expert.absent, -torch.inf)
            if self.settings.compare == "probabilities":
                scores = scores.log_softmax(1)
            answers.append(F.pad(scores, (0, total - scores.shape[1]), value=-torch.inf))
        return {"head": torch.stack(answers).amax(0)}
