"""TUNA: the stage's adapter that is surest of an image, together with one merged from them all.

Wang, Zhou and Ye, "Integrating Task-Specific and Universal Adapters for Pre-Trained Model-based
Class-Incremental Learning", arXiv 2508.08165.
"""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.methods.base.alignment import SnapshotMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.parts.snapshots import frozen_copy


@register("tuna")
class TUNA(SnapshotMethod):
    """Keeps an adapter for each stage, and predicts by the surest and by a merged one."""

    class Settings(SnapshotMethod.Settings):
        epochs: NonNegativeInt = 15
        batch_size: PositiveInt = 16
        head: Literal["linear", "cosine"] = "cosine"
        align_samples: PositiveInt = 80
        orthogonality: NonNegativeFloat = 0.0
        """The weight of the overlap with earlier adapters; it falls by a factor e each stage."""

    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.universal = frozen_copy(self.net)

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
        stacks = self.stacked_parameters(len(self.snapshots))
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
