"""Learning without memorizing: LwF, and keep looking where the old net looks.

Dhar, Singh, Peng, Wu and Chellappa, "Learning without Memorizing", arXiv 1811.08051.
"""

from collections.abc import Callable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.errors import UnsuitableError
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.registry import register
from cambium.methods.lwf import LwF, lwf_terms
from cambium.parts.snapshots import frozen_copy


@register("lwm")
class LwM(NetMethod):
    """Distils the previous net's scores and its attention maps, and stores no image."""

    class Settings(LwF.Settings):
        attention: NonNegativeFloat = 1.0
        """γ, the weight of the L1 distance between the two nets' maps."""

    offers = frozenset({"online-scoring"})
    forgets = True  # no image ever sets an old class against a new one
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        if not self.net.has_map:
            raise UnsuitableError(
                f"lwm needs a spatial map, which {engine.backbone.name} does not give. "
                "Take a ViT or one of timm's convolutional nets."
            )

    def learn(self, stage: Stage) -> None:
        old_net = frozen_copy(self.net)
        old_head = frozen_copy(self.head)

        def loss(batch: Batch) -> Named:
            features, maps, laid_out = self.net.with_map(batch.pixels)
            old_features, old_maps, _ = old_net.with_map(batch.pixels)
            logits = self.head(features)
            teacher_logits = old_head(old_features)
            best = logits[:, : stage.known].argmax(1, keepdim=True)
            attention = grad_cam(logits.gather(1, best), maps, laid_out)
            target = grad_cam(teacher_logits.gather(1, best), old_maps, laid_out).detach()
            distance = (attention - target).abs().sum(1).mean()
            ce = self.cross_entropy(logits, batch.labels)
            terms = lwf_terms(self.settings, self.totals[:-1], ce, logits, teacher_logits.detach())
            return terms | {"attention": self.settings.attention * distance}

        self.trainer(stage).fit(loss if stage.known else self.plain_loss, stage.images.augmented())


def grad_cam(scores: Tensor, maps: Tensor, laid_out: Callable[[Tensor], Tensor]) -> Tensor:
    """Return Grad-CAM maps (Selvaraju et al., 2017) of unit length, which stay in the graph."""
    (slopes,) = torch.autograd.grad(scores.sum(), maps, create_graph=True)
    weights = laid_out(slopes).float().mean(1, keepdim=True)
    return F.normalize((weights * laid_out(maps)).sum(2).relu(), eps=1e-8)
