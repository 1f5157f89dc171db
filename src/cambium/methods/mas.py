"""Memory aware synapses: a weight matters as much as the outputs depend on it.

Aljundi, Babiloni, Elhoseiny, Rohrbach and Tuytelaars, "Memory Aware Synapses: Learning what (not)
to forget", arXiv 1711.09601.
"""

from collections import deque

from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.methods.base.registry import register
from cambium.methods.base.regularization import PenaltyMethod, Sampled


@register("mas")
class MAS(PenaltyMethod):
    """Holds the weights to which the length of the logits is most sensitive."""

    class Settings(Sampled, PenaltyMethod.Settings):
        pass

    settings: Settings

    def learn(self, stage: Stage) -> None:
        def squared_length(batch: Batch) -> list[Tensor]:
            return [self.competing(self.logits(batch.pixels), batch.labels, 0).square().sum(1)]

        with self.sparing_other_heads(stage):
            deque(self.steps(stage, stage.images, self.settings.strength), maxlen=0)
        batches = self.settings.batches(self.engine, stage.images)
        self.anchor.move(self.weights, self.importances(squared_length, batches, power=1))
