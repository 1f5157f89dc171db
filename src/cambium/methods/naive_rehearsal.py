"""Naive rehearsal: a few stored images, repeated until they weigh as much as the new ones.

Hsu, Liu, Ramasamy and Kira, "Re-evaluating Continual Learning Scenarios: A Categorization and Case
for Strong Baselines", arXiv 1810.12488.
"""

import numpy as np

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.registry import register
from cambium.parts.exemplars import Budget, Exemplars, Selector


@register("naive-rehearsal")
class NaiveRehearsal(NetMethod):
    """Trains on each stage's images and as many repeats of its exemplars."""

    class Settings(Budget, NetMethod.Settings):
        selector: Selector = "random"

    needs = NetMethod.needs | {"stored-images"}
    offers = frozenset({"online-scoring"})

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = Exemplars(settings)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        self.memory.check(stage)

    def learn(self, stage: Stage) -> None:
        stored = self.memory.images(stage.images.view)
        repeats = max(1, len(stage.images) // max(1, len(stored)))
        images = stage.images + stored.subset(np.tile(np.arange(len(stored)), repeats))
        self.trainer(stage).fit(self.plain_loss, images.augmented())
        self.memory.update(stage, self.encode)
