"""TUNA: the stage's adapter that is surest of an image, together with one merged from them all.

Wang, Zhou and Ye, "Integrating Task-Specific and Universal Adapters for Pre-Trained Model-based
Class-Incremental Learning", arXiv 2508.08165.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.methods.base.snapshotting import SnapshotMethod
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

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.universal = frozen_copy(self.net)

    def loss(self, present: list[int], batch: Batch) -> dict[str, Tensor]:
        terms, count = super().loss(present, batch), len(self.snapshots)
        if self.settings.orthogonality and count > 1:
            # The mean entry of Û_t Û_iᵀ is the product of their mean rows.
            ups = [torch.stack([a.up.weight for a in each.blocks]) for each in self.snapshots]
            rows = F.normalize(torch.stack(ups), dim=-1).mean(2)  # (stages, blocks, bottleneck)
            overlap = (rows[:-1] * rows[-1]).sum(2).abs().mean(1).sum()
            terms["orthogonality"] = self.settings.orthogonality * math.exp(-count) * overlap
        return terms

    @torch.no_grad()
    def settle(self, stage: Stage) -> None:
        """Each weight gets the sign of the snapshots' mean, and the largest value of that sign."""
        super().settle(stage)
        stacks = self.stacked(len(self.snapshots))
        for parameter, stack in zip(self.universal.parameters(), stacks, strict=True):
            parameter.copy_(torch.where(stack.mean(0) > 0, stack.amax(0), stack.amin(0)))

    def encoders(self) -> Mapping[str, EncoderSpec]:
        named = {f"adapter {index}": each for index, each in enumerate(self.snapshots)}
        return named | {"universal": self.universal} if len(named) > 1 else named

    def forward(self, inputs: Inputs) -> Scores:
        logs = self.aligned(torch.stack(list(inputs.values()), 1)).log_softmax(2)
        own = logs[:, : len(self.snapshots)]
        surest = own[torch.arange(len(own)), (own.exp() * own).sum(2).argmax(1)]
        return {"head": torch.logaddexp(surest, logs[:, -1])}
