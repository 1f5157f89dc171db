"""Elastic weight consolidation: a penalty (λ/2) Σ F (θ - θ°)², with F the Fisher information.

Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", arXiv 1612.00796.
The online form is from Schwarz et al., "Progress & Compress", arXiv 1805.06370.
"""

from pydantic import Field, NonNegativeFloat

from cambium.data.stage import Stage
from cambium.methods.base.registry import register
from cambium.methods.base.regularization import ImportanceSettings, PenaltyMethod
from cambium.parts.regularization import FisherLabel


@register("ewc")
class EWC(PenaltyMethod):
    """Holds the weights near their values after each earlier stage, as far as they mattered."""

    class Settings(ImportanceSettings, PenaltyMethod.Settings):
        strength: NonNegativeFloat = 100.0
        fisher_label: FisherLabel = "sampled"
        """The class whose gradient is squared. `every` is exact, and `sampled` unbiased."""

    settings: Settings

    def learn(self, stage: Stage) -> None:
        self.fit_penalised(stage, self.settings.strength / 2)
        batches = self.settings.batches(self.engine, stage.images)
        fisher = self.fisher_information(batches, self.settings.fisher_label)
        self.anchor.add(self.weights, fisher)


@register("online-ewc")
class OnlineEWC(PenaltyMethod):
    """Holds the weights near their latest values, by a running sum of Fisher information."""

    class Settings(EWC.Settings):
        decay: float = Field(1.0, ge=0, le=1)
        """γ, which multiplies the earlier stages' information at each stage."""

    settings: Settings

    def learn(self, stage: Stage) -> None:
        self.fit_penalised(stage, self.settings.strength / 2)
        batches = self.settings.batches(self.engine, stage.images)
        fisher = self.fisher_information(batches, self.settings.fisher_label)
        self.anchor.move(self.weights, fisher, self.settings.decay)
