"""Weight aligning: scale the new classes' rows down to the length of the old ones.

Zhao, Xiao, Gan, Zhang and Xia, "Maintaining Discrimination and Fairness in Class Incremental
Learning", arXiv 1911.07053. As in PyCIL, weights may be negative and the bias stays.
"""

from pydantic import PositiveFloat

from cambium.data.stage import Stage
from cambium.methods.base.exemplar import ExemplarNetMethod, weighted_distillation_loss
from cambium.methods.base.registry import register
from cambium.parts.heads import LinearHead


@register("wa")
class WeightAligning(ExemplarNetMethod):
    """Distils with exemplars, then evens out the lengths of old and new rows of the head."""

    class Settings(ExemplarNetMethod.Settings):
        temperature: PositiveFloat = 2.0
        """Softens both sides of the distillation."""

    offers = frozenset({"online-scoring"})
    settings: Settings
    head: LinearHead

    def learn(self, stage: Stage) -> None:
        loss = weighted_distillation_loss(self, stage, self.settings.temperature)
        self.trainer(stage).fit(loss, self.memory.with_stage(stage).augmented())
        if stage.known and stage.new:
            self.head.align(stage.known)
        self.memory.update(stage, self.encode)
