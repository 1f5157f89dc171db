"""SimpleCIL: the nearest class mean by cosine, on a frozen backbone.

Zhou, Cai, Ye, Zhan and Liu, "Revisiting Class-Incremental Learning with Pre-Trained Models:
Generalizability and Adaptivity are All You Need", arXiv 2303.07338.
"""

from pydantic import PositiveFloat
from torch import Tensor

from cambium.methods.base import Inputs, Method, Scores
from cambium.methods.registry import register
from cambium.methods.statistical import StatisticalMethod
from cambium.parts.heads import cosine


@register("simplecil")
class SimpleCIL(StatisticalMethod):
    """The nearest class mean by cosine, on a frozen backbone."""

    class Settings(Method.Settings):
        scale: PositiveFloat = 20.0
        """Multiplies the cosines. It changes no prediction."""

    pooled = False
    settings: Settings

    def derive(self) -> dict[str, Tensor]:
        return {"means": self.statistics.means}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.settings.scale * cosine(inputs["features"], self.derived["means"])}
