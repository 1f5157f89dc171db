"""What DER and MEMO share: a branch for each stage, and an auxiliary head on the newest."""

from abc import abstractmethod
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.exemplar import RehearsalMethod
from cambium.parts.heads import LinearHead
from cambium.parts.losses import old_or_which_new


class ExpandingMethod(RehearsalMethod):
    class Settings(RehearsalMethod.Settings):
        epochs: NonNegativeInt = 10
        auxiliary: NonNegativeFloat = 1.0
        """The weight of the loss that makes the newest branch tell the new classes apart."""

    needs = RehearsalMethod.needs | {"new-classes"}
    settings: Settings
    head: LinearHead

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.head = LinearHead(engine.backbone.width)

    @abstractmethod
    def features(self, pixels: Tensor) -> Tensor:
        """All branches' features side by side, the oldest first."""

    def learn(self, stage: Stage) -> None:
        width = self.engine.backbone.width
        auxiliary = LinearHead(width, len(stage.new) + 1).to(self.engine.device)
        images = self.memory.with_stage(stage)
        # The head has just become wider, so the old rows start anew too, from the exemplars.
        self.settings.start_rows(self.head, images, 0, self.encode)
        if self.settings.head_start == "means":
            nn.init.zeros_(auxiliary.weight)  # random rows would bend the branch towards them

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self.features(batch.pixels)
            terms = {"ce": F.cross_entropy(self.head(features), batch.labels)}
            if stage.known:
                targets = old_or_which_new(batch.labels, stage.known)
                term = F.cross_entropy(auxiliary(features[:, -width:]), targets)
                terms["auxiliary"] = self.settings.auxiliary * term
            return terms

        trained = nn.ModuleDict({"method": self, "auxiliary": auxiliary})
        trainer = Trainer(self.engine, trained, self.settings.at(stage.index))
        trainer.fit(loss, images.augmented())
        self.memory.update(stage, self.encode)
