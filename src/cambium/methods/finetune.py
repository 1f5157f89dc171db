"""Fine-tuning: the whole net on each stage's images, with nothing against forgetting.

By default PILOT's variant (Sun, Zhou, Ye and Zhan, arXiv 2309.07117): the softmax covers only
the stage's classes, which forgets far less than one over all classes.
"""

from pydantic import NonNegativeFloat

from cambium.data.stage import Stage
from cambium.methods.base.finetune import NetMethod, Softmax
from cambium.methods.base.registry import register


@register("finetune")
class Finetune(NetMethod):
    """Trains the whole net on each stage alone: the lower baseline."""

    class Settings(NetMethod.Settings):
        weight_decay: NonNegativeFloat = 2e-4
        first_weight_decay: NonNegativeFloat | None = 5e-4
        softmax: Softmax = "current"

    offers = frozenset({"online-scoring"})
    forgets = True

    def learn(self, stage: Stage) -> None:
        self.trainer(stage).fit(self.plain_loss, stage.images.augmented())
