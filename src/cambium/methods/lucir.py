"""LUCIR: a cosine head, features that keep their direction, and a margin for the old classes.

Hou, Pan, Loy, Wang and Lin, "Learning a Unified Classifier Incrementally via Rebalancing",
CVPR 2019.
"""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.methods.base.exemplar import ExemplarNetMethod
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.parts.head_init import imprint
from cambium.parts.heads import CosineHead, cosine, keeping_rows
from cambium.parts.snapshots import frozen_copy


@register("lucir")
class LUCIR(ExemplarNetMethod):
    """Keeps old classes' directions fixed, and the features turned as they were."""

    class Settings(ExemplarNetMethod.Settings):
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

    from_scratch = AS_PUBLISHED | {"lr": 0.1, "scale": 1.0}
    settings: Settings
    head: CosineHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine, CosineHead(engine.backbone.width, scale=settings.scale))
        self.net.drop_last_relu()

    def learn(self, stage: Stage) -> None:
        settings = self.settings
        known = stage.known
        new = stage.images.subset(stage.images.labels >= known)
        # `head_start` decides the first stage's rows, and `imprint` decides the later ones.
        if not known:
            self.start_rows(new, known)
            nn.init.constant_(self.head.scale, settings.scale)
        elif settings.imprint and len(new):
            imprint(self.head, self.encode(new), new.labels, old=range(known))
        old_net = frozen_copy(self.net)
        old_rows = self.head.weight.detach()[:known].clone()
        strength = settings.strength * math.sqrt(known / len(stage.present))

        def loss(batch: Batch) -> Named:
            features = self.net(batch.pixels)
            cosines = cosine(features, torch.cat([old_rows, self.head.weight[known:]]))
            terms = {"ce": F.cross_entropy(self.head.scale * cosines, batch.labels)}
            if known:
                turned = 1 - F.cosine_similarity(features, old_net(batch.pixels))
                terms["features"] = strength * turned.mean()
                margins = self._margin_ranking(cosines, batch.labels, known)
                terms["margin"] = (margins * batch.extras["old"]).mean()
            return terms

        def weigh_old_images(batch: Batch) -> Batch:
            """Weigh the images so that the margin's term is a mean over the old ones alone."""
            old = batch.labels < known
            return batch.with_extras(old=old * len(batch) / old.sum().clamp(min=1))

        with keeping_rows(self.head, torch.arange(known)):
            images = self.memory.with_stage(stage).augmented()
            self.trainer(stage, start_rows=False).fit(loss, images, weigh_old_images)
        self.memory.update(stage, self.encode)

    def _margin_ranking(self, cosines: Tensor, labels: Tensor, known: int) -> Tensor:
        """Return the loss of equation 8 for each image."""
        new = cosines[:, known:]
        rivals = new.topk(min(self.settings.rivals, new.shape[1])).values
        true = cosines.gather(1, labels[:, None])
        return (self.settings.margin - true + rivals).relu().sum(1)
