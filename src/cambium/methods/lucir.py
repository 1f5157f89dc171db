"""LUCIR: a cosine head, features that keep their direction, and a margin for the old classes.

Hou, Pan, Loy, Wang and Lin, "Learning a Unified Classifier Incrementally via Rebalancing",
CVPR 2019.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.methods.base.exemplar import ExemplarNet
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.parts.head_init import imprint
from cambium.parts.heads import CosineHead, cosine, keeping_rows
from cambium.parts.snapshots import frozen_copy


@register("lucir")
class LUCIR(ExemplarNet):
    """Keeps old classes' directions fixed, and the features turned as they were."""

    class Settings(ExemplarNet.Settings):
        memory_size: PositiveInt | None = None
        memory_per_class: PositiveInt | None = 20
        strength: NonNegativeFloat = 5.0
        """λ_base; the features' term weighs this times √(old classes / the stage's)."""
        margin: NonNegativeFloat = 0.5
        """By which an old image's own cosine should beat those of the nearest new classes."""
        rivals: PositiveInt = 2
        """K, the number of those classes."""
        scale: PositiveFloat = 16.0
        """Where η starts. The paper's 1 takes thousands of steps to grow."""
        imprint: bool = True
        """Start each later class's row at the mean of its features."""

    offers = frozenset()
    from_scratch: ClassVar[Mapping[str, Any]] = {**AS_PUBLISHED, "lr": 0.1, "scale": 1.0}
    settings: Settings
    head: CosineHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net.drop_last_relu()

    def new_head(self) -> CosineHead:
        return CosineHead(self.engine.backbone.width, scale=self.settings.scale)

    def start_rows(self, images: ImageSet, known: int) -> None:
        """`head_start` decides the first stage's rows, and `imprint` the later ones."""
        new = images.subset(images.labels >= known)
        if not known:
            super().start_rows(images, known)
            with torch.no_grad():
                self.head.scale.fill_(self.settings.scale)
        elif self.settings.imprint and len(new):
            imprint(self.head, self.encode(new), new.labels, old=range(known))

    def learn(self, stage: Stage) -> None:
        settings, known = self.settings, stage.known
        old_net, old_rows = frozen_copy(self.net), self.head.weight.detach()[:known].clone()
        strength = settings.strength * math.sqrt(known / len(stage.present))

        def loss(batch: Batch) -> Named:
            features = self.net(batch.pixels)
            cosines = cosine(features, torch.cat([old_rows, self.head.weight[known:]]))
            terms = {"ce": F.cross_entropy(self.head.scale * cosines, batch.labels)}
            if known:
                turned = 1 - F.cosine_similarity(features, old_net(batch.pixels))
                terms["features"] = strength * turned.mean()
                terms["margin"] = (
                    self._ranking(cosines, batch, known) * batch.extras["old"]
                ).mean()
            return terms

        def weigh_old_images(batch: Batch) -> Batch:
            """So that the margin's term is a mean over them alone."""
            old = batch.labels < known
            return batch.with_extras(old=old * len(batch) / old.sum().clamp(min=1))

        with keeping_rows(self.head, torch.arange(known)):
            images = self.memory.with_stage(stage).augmented()
            self.trainer(stage).fit(loss, images, weigh_old_images)
        self.memory.update(stage, self.encode)

    def _ranking(self, cosines: Tensor, batch: Batch, known: int) -> Tensor:
        """Equation 8, for each image."""
        new = cosines[:, known:]
        rivals = new.topk(min(self.settings.rivals, new.shape[1])).values
        own = cosines.gather(1, batch.labels[:, None])
        return (self.settings.margin - own + rivals).relu().sum(1)
