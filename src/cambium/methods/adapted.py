"""Any adaptation in the first stage, under a head that is derived from class statistics."""

from typing import Any, Literal

from torch import Tensor

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.methods import registry
from cambium.methods.analytic import AnalyticMethod
from cambium.methods.whitened_cosine import WhitenedCosine


@registry.register("adapted")
class Adapted(AnalyticMethod):
    """Adapts in the first stage; then `whitened-cosine`, `lda` or `simplecil`."""

    class Settings(AnalyticMethod.Settings, WhitenedCosine.Settings):
        head: Literal["whitened-cosine", "lda", "simplecil"] = "whitened-cosine"
        """The method that gets the adapted features."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        kind: Any = registry.by_name(settings.head)
        self.head = kind(settings, engine, self.width)

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout)

    def fit(self, features: Tensor, stage: Stage) -> None:
        self.head.statistics.add(features, stage.images.labels)

    def score(self, features: Tensor) -> Tensor:
        return self.head({"features": features})["head"]
