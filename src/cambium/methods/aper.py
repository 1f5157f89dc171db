"""APER, earlier called ADAM: adapt in the first stage, then SimpleCIL on both nets' features.

Zhou, Cai, Ye, Zhan and Liu, "Revisiting Class-Incremental Learning with Pre-Trained Models:
Generalizability and Adaptivity are All You Need", arXiv 2303.07338.
"""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.methods.analytic import AnalyticMethod
from cambium.methods.registry import register
from cambium.methods.simplecil import SimpleCIL
from cambium.parts.heads import cosine
from cambium.parts.statistics import ClassStatistics


class APER(AnalyticMethod):
    class Settings(AnalyticMethod.Settings, SimpleCIL.Settings):
        with_pretrained: bool = True

    needs = AnalyticMethod.needs | {"vit"}

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.statistics = ClassStatistics(self.width)

    def grow(self, layout: Layout) -> None:
        self.statistics.grow(layout.total)

    def fit(self, features: Tensor, stage: Stage) -> None:
        self.statistics.add(features, stage.images.labels)

    def score(self, features: Tensor) -> Tensor:
        return self.settings.scale * cosine(features, self.statistics.means.to(features))


@register("aper-finetune")
class APERFinetune(APER):
    """Fine-tunes a copy of the whole net in the first stage; then class means."""

    class Settings(APER.Settings):
        adaptation: Literal["finetune"] = "finetune"
        epochs: NonNegativeInt = 6
        batch_size: PositiveInt = 128
        weight_decay: NonNegativeFloat = 0.05

    needs = AnalyticMethod.needs


@register("aper-ssf")
class APERScaleShift(APER):
    """Trains a scale and a shift for every layer in the first stage; then class means."""

    class Settings(APER.Settings):
        adaptation: Literal["ssf"] = "ssf"


@register("aper-vpt-shallow")
class APERShallowPrompts(APER):
    """Trains prompt tokens for the first block in the first stage; then class means."""

    class Settings(APER.Settings):
        adaptation: Literal["vpt-shallow"] = "vpt-shallow"


@register("aper-vpt-deep")
class APERDeepPrompts(APER):
    """Trains prompt tokens for every block in the first stage; then class means."""

    class Settings(APER.Settings):
        adaptation: Literal["vpt-deep"] = "vpt-deep"


@register("aper-adapter")
class APERAdapter(APER):
    """Trains an adapter beside every MLP in the first stage; then class means."""

    class Settings(APER.Settings):
        adaptation: Literal["adapter"] = "adapter"
