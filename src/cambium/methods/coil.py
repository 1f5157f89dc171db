"""Coil: classifier rows are transported from old classes to new ones, and back.

Zhou, Ye and Zhan, "Co-Transport for Class-Incremental Learning", arXiv 2107.12654. Unlike in
PILOT, old classes' centres come from the exemplars alone, and both marginals of a plan sum to 1.
"""

from collections.abc import Mapping

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.exemplar import ExemplarMethod
from cambium.methods.base.registry import register
from cambium.parts.exemplars import class_centres
from cambium.parts.head_init import transport_rows
from cambium.parts.heads import CosineHead, cosine
from cambium.parts.losses import distillation
from cambium.parts.snapshots import frozen_copy


@register("coil")
class Coil(ExemplarMethod):
    """iCaRL's losses, with optimal transport between old and new classifier rows."""

    class Settings(ExemplarMethod.Settings):
        epochs: NonNegativeInt = 10
        batch_size: PositiveInt = 64
        weight_decay: NonNegativeFloat = 5e-4
        first_weight_decay: NonNegativeFloat | None = None
        temperature: PositiveFloat = 2.0
        """Softens both sides of every distillation."""
        sinkhorn: PositiveFloat = 0.464
        """The entropic regularisation of the transport."""
        norm: float = Field(3.0, ge=1)
        """The p of the ℓ_p distance between class centres."""
        prospective: NonNegativeFloat = 1e-3
        """The weight of the transport from old to new, in the first epoch."""
        retrospective: NonNegativeFloat = 1e-3
        """The weight that the transport from new to old grows towards in later epochs."""
        refresh: PositiveInt = 30
        """Batches between two calculations of the transport from new to old."""

    needs = ExemplarMethod.needs | {"new-classes"}
    settings: Settings
    head: CosineHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy()
        self.head = CosineHead(engine.backbone.width)

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        images = self.memory.with_stage(stage)
        trainer = Trainer(self.engine, self, self.settings.at(stage.index))
        if stage.known:
            self._co_transport(stage, images, trainer)
        else:
            self.settings.start_rows(self.head, images, 0, self.encode)
            trainer.fit(self._first_loss, images.augmented())
        self.memory.update(stage, self.encode)

    def _first_loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": F.cross_entropy(self.head(self.net(batch.pixels)), batch.labels)}

    def _co_transport(self, stage: Stage, images: ImageSet, trainer: Trainer) -> None:
        settings = self.settings
        weight = self.head.weight
        tau = settings.temperature
        old, new = slice(stage.known), slice(stage.known, None)
        old_share = stage.known / stage.total

        def transported(source: slice, target: slice) -> Tensor:
            centres = class_centres(self.encode(images), images.labels, stage.total)
            return transport_rows(
                weight[source], centres[source], centres[target], settings.sinkhorn, settings.norm
            )

        teacher = frozen_copy(nn.Sequential(self.net, self.head))
        rows = transported(old, new)  # later replaced by those from new to old
        with torch.no_grad():
            weight[new] = rows * weight[old].norm(dim=1).mean() / rows.norm(dim=1).mean()
        settings.start_rows(self.head, stage.images, stage.known, self.encode)

        def refresh(batch: Batch) -> Batch:
            nonlocal rows
            if trainer.epoch and trainer.position % settings.refresh == 0:
                rows = transported(new, old)
            return batch

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self.net(batch.pixels)
            teacher_logits = teacher(batch.pixels)[:, old]
            logits = self.head(features)
            if trainer.epoch == 0:
                term = distillation(logits[:, new], cosine(features, rows), tau)
                term = settings.prospective * term
            else:
                term = distillation(cosine(features, rows), teacher_logits, tau)
                elapsed = trainer.scheduled_epoch / settings.epochs
                term = settings.retrospective * elapsed**2 * term
            return {
                "ce": (1 - old_share) * F.cross_entropy(logits, batch.labels),
                "kd": old_share * distillation(logits[:, old], teacher_logits, tau),
                "transport": term,
            }

        trainer.fit(loss, images.augmented(), refresh)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}
