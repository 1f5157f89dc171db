"""Memory aware synapses: a weight matters as much as the outputs depend on it.

Aljundi, Babiloni, Elhoseiny, Rohrbach and Tuytelaars, "Memory Aware Synapses: Learning what (not)
to forget", arXiv 1711.09601.
"""

from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.methods.base.registry import register
from cambium.methods.base.regularization import ImportanceSettings, PenaltyMethod


@register("mas")
class MAS(PenaltyMethod):
    """Holds the weights to which the length of the logits is most sensitive."""

    class Settings(ImportanceSettings, PenaltyMethod.Settings):
        pass

    settings: Settings

    def learn(self, stage: Stage) -> None:
        def squared_length(batch: Batch) -> list[Tensor]:
            logits = self.mask_other_stages(self.logits(batch.pixels), batch.labels, fill=0)
            return [logits.square().sum(1)]

        self.fit_penalised(stage, self.settings.strength)
        batches = self.settings.batches(self.engine, stage.images)
        self.anchor.move(self.weights, self.importances(squared_length, batches, power=1))
