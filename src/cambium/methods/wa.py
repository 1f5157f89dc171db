"""Weight aligning: scale the new classes' rows down to the length of the old ones.

Zhao, Xiao, Gan, Zhang and Xia, "Maintaining Discrimination and Fairness in Class Incremental
Learning", arXiv 1911.07053. As in PyCIL, weights may be negative and the bias stays.
"""

from cambium.data.stage import Stage
from cambium.methods.base.rebalancing import RebalancingMethod
from cambium.methods.base.registry import register


@register("wa")
class WeightAligning(RebalancingMethod):
    """Distils with exemplars, then evens out the lengths of old and new rows of the head."""

    def learn(self, stage: Stage) -> None:
        self.distil(stage, self.memory.with_stage(stage))
        if stage.known and stage.new:
            self.head.align(stage.known)
        self.memory.update(stage, self.encode)
