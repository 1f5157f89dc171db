"""Fixed representation: the net learns in the first stage, and after that only new heads do."""

from typing import Literal

from torch import Tensor

from cambium.data.stage import Layout, Stage
from cambium.engine.batches import Batch
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.registry import register


@register("fixed-representation")
class FixedRepresentation(NetMethod):
    """Freezes the net after the first stage, so that old classes' scores never change."""

    class Settings(NetMethod.Settings):
        softmax: Literal["current"] = "current"

    forgets = True  # nothing teaches the heads of different stages to yield to each other

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        self.net.requires_grad_(not layout.index)

    def learn(self, stage: Stage) -> None:
        if not stage.index:
            self.trainer(stage).fit(self.plain_loss, stage.images.augmented())
            return

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": self.cross_entropy(self.head(batch.pixels), batch.labels)}

        # The net sees each image once, unaugmented, rather than once an epoch.
        features = self.engine.as_batch(self.encode(stage.images), stage.images)
        with self.sparing_other_heads(stage):
            self.trainer(stage).fit(loss, features)
