"""Synaptic intelligence: a weight matters as much as its path has lowered the loss.

Zenke, Poole and Ganguli, "Continual Learning Through Synaptic Intelligence", arXiv 1703.04200.
"""

from pydantic import NonNegativeFloat, PositiveFloat

from cambium.data.stage import Stage
from cambium.methods.base.registry import register
from cambium.methods.base.regularization import PenaltyMethod
from cambium.parts.regularization import PathIntegral


@register("si")
class SynapticIntelligence(PenaltyMethod):
    """Holds the weights whose changes lowered earlier stages' losses the most."""

    class Settings(PenaltyMethod.Settings):
        strength: NonNegativeFloat = 0.1
        damping: PositiveFloat = 0.1
        """ξ, which keeps a weight that hardly moved from counting for much."""

    settings: Settings

    def learn(self, stage: Stage) -> None:
        path = PathIntegral(self.weights)
        with self.sparing_other_heads(stage):
            for step in self.penalised_steps(stage, stage.images, self.settings.strength):
                path.extend(step.gradients.tensors)
        # Equation 5. A negative importance would leave the loss without a lower bound.
        importance = {
            name: gain.clamp(min=0) / (distance.square() + self.settings.damping)
            for name, gain, distance in path.finish()
        }
        self.anchor.move(self.weights, importance)
