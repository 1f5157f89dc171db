"""APER, earlier called ADAM: adapt in the first stage, then SimpleCIL on both nets' features.

Zhou, Cai, Ye, Zhan and Liu, "Revisiting Class-Incremental Learning with Pre-Trained Models:
Generalizability and Adaptivity are All You Need", arXiv 2303.07338.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.encoding import PRETRAINED, Encoder
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.methods.base import Inputs, Method, Need, Scores
from cambium.methods.registry import register
from cambium.methods.simplecil import SimpleCIL
from cambium.parts.adaptations import Adapters, ScalesAndShifts, VisualPrompts
from cambium.parts.heads import CosineHead, cosine
from cambium.parts.statistics import ClassStatistics


class APER(Method):
    class Settings(Training, SimpleCIL.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 48
        weight_decay: NonNegativeFloat = 5e-4
        schedule: Literal["constant", "step", "cosine"] = "cosine"

    needs = frozenset[Need]({"vit", "boundaries"})

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.adapted = self.adaptation()
        self.statistics = ClassStatistics(2 * engine.backbone.width)

    @abstractmethod
    def adaptation(self) -> nn.Module:
        """From pixels to features, with the parameters to train."""

    def grow(self, layout: Layout) -> None:
        self.statistics.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        if stage.index == 0:
            head = CosineHead(self.engine.backbone.width, stage.total).to(self.engine.device)
            net = nn.Sequential(self.adapted, head)
            Trainer(self.engine, net, self.settings, "adaptation").fit(
                lambda batch: {"ce": F.cross_entropy(net(batch.pixels), batch.labels)},
                stage.images.augmented(),
            )
        self.statistics.add(self.encode(stage.images), stage.images.labels)

    def encoders(self) -> Mapping[str, Encoder]:
        return {"pretrained": PRETRAINED, "adapted": self.adapted}

    def forward(self, inputs: Inputs) -> Scores:
        features = torch.cat([inputs["pretrained"], inputs["adapted"]], 1)
        return {"head": self.settings.scale * cosine(features, self.statistics.means.to(features))}


@register("aper-finetune")
class APERFinetune(APER):
    """Fine-tunes a copy of the whole net in the first stage; then class means."""

    class Settings(APER.Settings):
        epochs: NonNegativeInt = 6
        batch_size: PositiveInt = 128
        weight_decay: NonNegativeFloat = 0.05

    needs = APER.needs - {"vit"}

    def adaptation(self) -> nn.Module:
        return self.engine.backbone.trainable_copy()


@register("aper-ssf")
class APERScaleShift(APER):
    """Trains a scale and a shift for every layer in the first stage; then class means."""

    def adaptation(self) -> nn.Module:
        return ScalesAndShifts(self.engine.backbone)


@register("aper-vpt-shallow")
class APERShallowPrompts(APER):
    """Trains prompt tokens for the first block in the first stage; then class means."""

    class Settings(APER.Settings):
        tokens: PositiveInt = 5
        """Prompt tokens in a block."""
        start: Literal["random", "zero"] = "random"
        """How they start. PILOT's start at zero, and so stay equal to each other."""

    deep = False

    def adaptation(self) -> nn.Module:
        settings = self.settings
        return VisualPrompts(self.engine.backbone, settings.tokens, self.deep, settings.start)


@register("aper-vpt-deep")
class APERDeepPrompts(APERShallowPrompts):
    """Trains prompt tokens for every block in the first stage; then class means."""

    deep = True


@register("aper-adapter")
class APERAdapter(APER):
    """Trains an adapter beside every MLP in the first stage; then class means."""

    class Settings(APER.Settings):
        bottleneck: PositiveInt = 64
        """The width inside an adapter."""
        adapter_scale: PositiveFloat = 0.1
        """Multiplies an adapter's output."""
        dropout: float = Field(0.1, ge=0, lt=1)
        """Inside an adapter."""

    def adaptation(self) -> nn.Module:
        s = self.settings
        return Adapters(self.engine.backbone, s.bottleneck, s.adapter_scale, s.dropout)
