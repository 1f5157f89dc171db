"""LAE: a small module learns, a slow average of it accumulates, and the surer of them predicts.

Gao, Zhao, Sun, Xi, Zhang, Ghanem and Zhang, "A Unified Continual Learning Framework with General
Parameter-Efficient Tuning", arXiv 2303.10070.
"""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.core import Engine
from cambium.engine.optimising import Optimizer
from cambium.engine.trainer import Trainer
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.parts.attention_tuning import AttentionAdapters, CalibratedPrefixes
from cambium.parts.heads import uniform_weights
from cambium.parts.low_rank import LowRankUpdates
from cambium.parts.snapshots import frozen_copy


@register("lae")
class LAE(AlignedMethod):
    """Tunes prefixes throughout, and predicts by them or by their slow average."""

    class Settings(AlignedMethod.Settings):
        epochs: NonNegativeInt = 5
        batch_size: PositiveInt = 128
        optimizer: Optimizer = "adam"
        lr: PositiveFloat = 0.0028125
        weight_decay: NonNegativeFloat = 0.0
        head_epochs: NonNegativeInt = 3
        """The first so many of `epochs` train only the head, on one random view of each image."""
        module: Literal["prefix", "adapter", "lora"] = "prefix"
        """What is tuned in the attention."""
        tuned_blocks: PositiveInt = 5
        """In so many of the first blocks."""
        length: PositiveInt = 10
        """Keys and values in a prefix."""
        rank: PositiveInt = 5
        """The width inside an adapter, or the rank of an update."""
        decay: float = Field(0.9999, ge=0, le=1)
        """What the average keeps of itself in a step."""

    new_rows = staticmethod(uniform_weights)

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        backbone, blocks = engine.backbone, min(settings.tuned_blocks, engine.backbone.depth)
        modules: dict[str, Any] = {
            "prefix": partial(CalibratedPrefixes, backbone, settings.length),
            "adapter": partial(AttentionAdapters, backbone, settings.rank),
            "lora": partial(LowRankUpdates, backbone, ["k", "v"], settings.rank),
        }
        self.net = modules[settings.module](blocks=blocks)
        self.average = frozen_copy(self.net)

    def tune(self, stage: Stage) -> None:
        engine, present, settings = self.engine, stage.present, self.settings.at(stage.index)
        first = min(settings.head_epochs, settings.epochs)
        both = self.trainer(stage, epochs=settings.epochs - first)
        steps = both.steps(partial(self.loss, present), stage.images.augmented())
        if first:
            training = settings.replace(epochs=first, schedule="constant")
            alone = Trainer(engine, both.module, training, "head", both.optimiser)
            head_steps = alone.steps(
                lambda batch: {"ce": self.cross_entropy(batch.pixels, batch.labels, present)},
                engine.augmented_features(self.net, stage.images, "head"),
            )
            steps = chain(head_steps, steps)
        for _ in steps:
            self._accumulate(1 - settings.decay)
        if stage.index == 0:
            self._accumulate(1)

    @torch.no_grad()
    def _accumulate(self, share: float) -> None:
        for slow, fast in zip(self.average.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast, share)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        online = {"online": self.net}
        return online | {"average": self.average} if len(self.sizes) > 1 else online

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.aligned(torch.stack(list(inputs.values()))).log_softmax(2).amax(0)}
