"""SimpleCIL: the nearest class mean by cosine, on a frozen backbone.

Zhou, Cai, Ye, Zhan and Liu, "Revisiting Class-Incremental Learning with Pre-Trained Models:
Generalizability and Adaptivity are All You Need", arXiv 2303.07338.
"""

from pydantic import PositiveFloat

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.methods.base import Inputs, Method, Scores
from cambium.methods.registry import register
from cambium.parts.heads import cosine
from cambium.parts.statistics import ClassStatistics


@register("simplecil")
class SimpleCIL(Method):
    """The nearest class mean by cosine, on a frozen backbone."""

    class Settings(Method.Settings):
        scale: PositiveFloat = 20.0
        """Multiplies the cosines. It sharpens confidences and changes no prediction."""

    offers = frozenset({"order-independence"})
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.statistics = ClassStatistics(engine.backbone.width)

    def grow(self, layout: Layout) -> None:
        self.statistics.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        self.statistics.add(self.engine.features(stage.images), stage.images.labels)

    def forward(self, inputs: Inputs) -> Scores:
        features = inputs["features"]
        return {"head": self.settings.scale * cosine(features, self.statistics.means.to(features))}
