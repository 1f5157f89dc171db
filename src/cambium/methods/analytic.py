"""What the methods share that compute a head from features, after adapting in the first stage."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.encoding import Encoder
from cambium.methods.base import Inputs, Method, Need, Scores
from cambium.parts.first_stage import FirstStage, adapt, adaptation
from cambium.parts.reading import Reading, Tapped
from cambium.parts.ridge import RandomFeatures, Width


class AnalyticMethod(Method):
    """A head implements `grow`, `fit` and `score`; settings choose what its features come from."""

    class Settings(Reading, FirstStage, Method.Settings):
        with_pretrained: bool = False
        """The untouched backbone's features too, beside the adapted ones."""

    needs = frozenset[Need]({"boundaries"})
    settings: Any

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.adapted = adaptation(engine.backbone, settings)
        untouched = settings.encoder(engine.backbone)
        self._encoders: dict[str, Encoder] = {}
        if settings.with_pretrained or self.adapted is None:
            self._encoders["pretrained"] = untouched
        if self.adapted is not None:
            self._encoders["adapted"] = Tapped(self.adapted, untouched)
        self.width = settings.feature_width(engine.backbone) * len(self._encoders)

    @abstractmethod
    def fit(self, features: Tensor, stage: Stage) -> None:
        """`features` are the stage's, (images, width) on the CPU."""

    @abstractmethod
    def score(self, features: Tensor) -> Tensor: ...

    def learn(self, stage: Stage) -> None:
        if stage.index == 0 and self.adapted is not None:
            adapt(self.engine, self.adapted, self.settings, stage)
        self.fit(self.encode(stage.images), stage)

    def encoders(self) -> Mapping[str, Encoder]:
        return self._encoders

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.score(torch.cat(list(inputs.values()), 1))}


class RidgeMethod(AnalyticMethod):
    """A linear head on random features."""

    class Settings(AnalyticMethod.Settings):
        width: Width | None = 10_000
        """The number of random features; null for the features as they are."""
        unit_rows: bool = False
        """Score by the cosine to each class's weights, as PILOT does."""

    weight: Tensor
    """(width, classes)"""

    def __init__(self, settings: Any, engine: Engine, uniform: bool = False) -> None:
        super().__init__(settings, engine)
        self.lift = RandomFeatures(self.width, settings.width, uniform=uniform)

    def grow(self, layout: Layout) -> None:
        self.register_buffer("weight", torch.zeros(self.lift.width, layout.total))

    def score(self, features: Tensor) -> Tensor:
        if self.settings.unit_rows:  # the length of h is the same for every class
            return self.lift.through(features, F.normalize(self.weight, dim=0))
        return self.lift.through(features, self.weight)
