"""iCaRL: exemplars and distillation from the previous stage's net.

Rebuffi, Kolesnikov, Sperl and Lampert, "iCaRL: Incremental Classifier and Representation
Learning", arXiv 1611.07725. As in PILOT, softmax losses replace the paper's sigmoids.
"""

from collections.abc import Mapping

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.encoding import Encoder
from cambium.engine.loading import Batch
from cambium.engine.trainer import Trainer
from cambium.methods.registry import register
from cambium.methods.rehearsal import RehearsalMethod
from cambium.parts.heads import LinearHead
from cambium.parts.losses import distillation
from cambium.parts.snapshots import frozen_copy


@register("icarl")
class ICaRL(RehearsalMethod):
    """Trains the whole net with exemplars, distilling from its former self."""

    class Settings(RehearsalMethod.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        temperature: PositiveFloat = 2.0
        """Softens both sides of the distillation."""

    settings: Settings
    head: LinearHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy()
        self.head = LinearHead(engine.backbone.width)

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        old = slice(stage.known)
        teacher = frozen_copy(nn.Sequential(self.net, self.head)) if stage.known else None

        def loss(batch: Batch) -> dict[str, Tensor]:
            logits = self.head(self.net(batch.pixels))
            terms = {"ce": F.cross_entropy(logits, batch.labels)}
            if teacher:
                taught = teacher(batch.pixels)[:, old]
                terms["kd"] = distillation(logits[:, old], taught, self.settings.temperature)
            return terms

        trainer = Trainer(self.engine, self, self.settings.at(stage.index))
        trainer.fit(loss, self.memory.with_stage(stage).augmented())
        self.memory.update(stage, self.encode)

    def encoders(self) -> Mapping[str, Encoder]:
        return {"features": self.net}
