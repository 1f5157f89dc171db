"""Fine-tuning: the whole net on each stage's images, with nothing against forgetting.

PILOT's variant (Sun, Zhou, Ye and Zhan, arXiv 2309.07117): the softmax covers only the stage's
classes, which forgets far less than one over all classes.
"""

from collections.abc import Mapping

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.encoding import Encoder
from cambium.engine.loading import Batch
from cambium.engine.optimising import StagedTraining
from cambium.engine.trainer import Trainer
from cambium.methods.base import Inputs, Method, Scores
from cambium.methods.registry import register
from cambium.parts.heads import LinearHead
from cambium.parts.losses import local_cross_entropy


@register("finetune")
class Finetune(Method):
    """Trains the whole net on each stage alone: the lower baseline."""

    class Settings(StagedTraining, Method.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        lr: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 2e-4
        first_weight_decay: NonNegativeFloat | None = 5e-4

    needs = frozenset({"boundaries"})
    forgets = True
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy()
        self.head = LinearHead(engine.backbone.width)

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        present = stage.present

        def loss(batch: Batch) -> dict[str, Tensor]:
            logits = self.head(self.net(batch.pixels))
            return {"ce": local_cross_entropy(logits, batch.labels, present)}

        Trainer(self.engine, self, self.settings.at(stage.index)).fit(
            loss, stage.images.augmented()
        )

    def encoders(self) -> Mapping[str, Encoder]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(inputs["features"])}
