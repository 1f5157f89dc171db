"""TUNA: the stage's adapter that is surest of an image, together with one merged from them all.

Wang, Zhou and Ye, "Integrating Task-Specific and Universal Adapters for Pre-Trained Model-based
Class-Incremental Learning", arXiv 2508.08165.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.parts.adapters import Adapters, AdapterSettings, stacked_parameters
from cambium.parts.snapshots import frozen_copy, trainable_copy


@register("tuna")
class TUNA(AlignedMethod):
    """Keeps an adapter for each stage, and predicts by the surest and by a merged one."""

    class Settings(AdapterSettings, AlignedMethod.Settings):
        bottleneck: PositiveInt = 16
        schedule: Schedule = "cosine"
        align_epochs: NonNegativeInt = 30
        align_lr: PositiveFloat = 0.005
        epochs: NonNegativeInt = 15
        batch_size: PositiveInt = 16
        head: Literal["linear", "cosine"] = "cosine"
        align_samples: PositiveInt = 80
        orthogonality: NonNegativeFloat = 0.0
        """The weight of the overlap with earlier adapters; it falls by a factor e each stage."""

    needs = AlignedMethod.needs | {"vit"}
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.snapshots: Any = nn.ModuleList([Adapters.from_settings(engine.backbone, settings)])
        self.universal = frozen_copy(self.net)

    @property
    def net(self) -> Adapters:  # type: ignore[override]
        """The newest adapter."""
        return self.snapshots[-1]

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.snapshots.append(trainable_copy(self.net.requires_grad_(False)))

    def learn(self, stage: Stage) -> None:
        present = stage.present

        def loss(batch: Batch) -> dict[str, Tensor]:
            terms = {"ce": self.cross_entropy(self.net(batch.pixels), batch.labels, present)}
            if self.settings.orthogonality and stage.index:
                weight = self.settings.orthogonality * math.exp(-len(self.snapshots))
                terms["orthogonality"] = weight * self._overlap()
            return terms

        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            self.trainer(stage).fit(loss, stage.images.augmented())
        self._merge_adapters()
        self.update_gaussians(stage, before)
        self.align_head(stage)

    def _overlap(self) -> Tensor:
        """Return how far the newest adapter's up-projections overlap with the earlier ones'."""
        # The mean entry of Û_t Û_iᵀ is the product of their mean rows.
        ups = [torch.stack([a.up.weight for a in each.blocks]) for each in self.snapshots]
        rows = F.normalize(torch.stack(ups), dim=-1).mean(2)  # (stages, blocks, bottleneck)
        return (rows[:-1] * rows[-1]).sum(2).abs().mean(1).sum()

    @torch.no_grad()
    def _merge_adapters(self) -> None:
        """Give each universal weight the adapters' largest value with the sign of their mean."""
        stacks = stacked_parameters(self.snapshots)
        for parameter, stack in zip(self.universal.parameters(), stacks, strict=True):
            parameter.copy_(torch.where(stack.mean(0) > 0, stack.amax(0), stack.amin(0)))

    def encoders(self) -> Mapping[str, EncoderSpec]:
        named = {f"adapter {index}": each for index, each in enumerate(self.snapshots)}
        return named | {"universal": self.universal} if len(named) > 1 else named

    def forward(self, inputs: Inputs) -> Scores:
        """Add the probabilities under the adapter of least entropy and under the universal one."""
        logs = self.aligned(torch.stack(list(inputs.values()), 1)).log_softmax(2)
        by_stage = logs[:, : len(self.snapshots)]  # (images, stages, classes)
        surest = (by_stage.exp() * by_stage).sum(2).argmax(1)
        return {"head": torch.logaddexp(by_stage[torch.arange(len(logs)), surest], logs[:, -1])}
