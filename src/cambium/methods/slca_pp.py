"""SLCA++: SLCA on norms, biases and one low-rank update, with a symmetric cross-entropy.

Zhang, Wang, Kang, Chen and Wei, "SLCA++: Unleash the Power of Sequential Fine-tuning for Continual
Learning with Pre-training", arXiv 2408.08295.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.methods.slca import SLCA
from cambium.nets.backbone import Backbone
from cambium.nets.insertions import Projection
from cambium.parts.adapters import projections
from cambium.parts.lora import LoRA
from cambium.parts.losses import mask_logits

LOG_ZERO = math.log(1e-4)  # stands for the logarithm of a wrong class's target


class HybridViT(nn.Module):
    """The backbone with norms, biases and a class token of its own, under low-rank updates."""

    def __init__(
        self, backbone: Backbone, sites: Sequence[Projection], rank: int, scale: float
    ) -> None:
        super().__init__()
        self.updates = LoRA(backbone, sites, rank, scale)
        self.vit = backbone.trainable_copy(
            only=lambda name: any(word in name for word in ("norm", "bias", "cls_token"))
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return self.vit(pixels, self.updates.insertions())


@register("slca-pp")
class SLCAPlusPlus(AlignedMethod):
    """Tunes norms, biases and one low-rank update, then aligns the head on class Gaussians."""

    class Settings(SLCA.Settings):
        batch_size: PositiveInt = 128
        net_lr_scale: NonNegativeFloat = 0.1
        schedule: Schedule = "cosine"
        min_lr: NonNegativeFloat = 1e-4
        align_epochs: NonNegativeInt = 5
        age_shrink: float = Field(0.0, ge=0, lt=1)
        age_scale: NonNegativeFloat = 0.02
        lora_sites: tuple[Projection, ...] = Field(("qkv", "fc1", "fc2"), min_length=1)
        """The layers with an update. The authors' optimiser is given only those of `qkv`."""
        lora_rank: PositiveInt = 4
        """Of the updates."""
        lora_scale: PositiveFloat = 0.8
        """Multiplies them."""
        first_lora_lr_scale: PositiveFloat = 0.5
        """Their `net_lr_scale` in the first stage."""
        forward_weight: NonNegativeFloat = 1.0
        """The weight of the cross-entropy."""
        reverse_weight: NonNegativeFloat = 0.1
        """That of the cross-entropy with target and prediction exchanged."""

    needs = AlignedMethod.needs | {"vit"}
    settings: Settings
    net: HybridViT

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = HybridViT(
            engine.backbone, settings.lora_sites, settings.lora_rank, settings.lora_scale
        )

    def learn(self, stage: Stage) -> None:
        present = stage.present

        def loss(batch: Batch) -> dict[str, Tensor]:
            logits = mask_logits(self.head(self.net(batch.pixels)), present)
            errors = F.cross_entropy(logits, batch.labels, reduction="none")
            return {
                "ce": self.settings.forward_weight * errors.mean(),
                "reverse": self.settings.reverse_weight * LOG_ZERO * (-errors).expm1().mean(),
            }

        lr_scales = {}
        if stage.index == 0:
            lr_scales["net.updates."] = self.settings.first_lora_lr_scale
            self._start_at_singular_vectors()
        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            self.trainer(stage, lr_scales).fit(loss, stage.images.augmented())
        self.update_gaussians(stage, before)
        self.align_head(stage)

    @torch.no_grad()
    def _start_at_singular_vectors(self) -> None:
        """Set each A to its weight's leading right singular vectors."""
        for site, factors in self.net.updates.stages[0].items():
            layers = projections(self.engine.backbone, site)
            for down, layer in zip(factors.down, layers, strict=True):
                weight = layer.weight
                tall = len(weight) >= weight.shape[1]
                vectors = torch.linalg.eigh(weight.T @ weight if tall else weight @ weight.T)[1]
                leading = vectors.flip(1)[:, : len(down)].T
                down[: len(leading)] = leading if tall else F.normalize(leading @ weight)
