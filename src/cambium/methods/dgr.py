"""DGR: iCaRL's losses, with the head's gradients reweighted so that no class outgrows the others.

He, "Gradient Reweighting: Towards Imbalanced Class-Incremental Learning", arXiv 2402.18528.
"""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import LossOutput
from cambium.engine.optimising import Schedule
from cambium.methods.base.exemplar import ExemplarNet
from cambium.methods.base.registry import register
from cambium.parts.losses import distillation

TINY = 1e-30  # guards the quotients of gradients that vanish


@register("dgr")
class DGR(ExemplarNet):
    """Trains the whole net with exemplars, balancing the head's gradients among the classes."""

    class Settings(ExemplarNet.Settings):
        schedule: Schedule = "cosine"
        weight_decay: NonNegativeFloat = 5e-4
        temperature: PositiveFloat = 2.0
        """Softens both sides of the distillation."""
        distillation: NonNegativeFloat = 1.0
        """λ. Times old over new classes, it is the distillation's weight in the net."""
        attenuation: NonNegativeFloat = 1.0
        """γ: the new classes' gradients shrink by exp(-γ × the old classes' share)."""

    needs = ExemplarNet.needs | {"new-classes"}
    offers = frozenset()  # the prior counts the stage's labels in advance
    settings: Settings

    def learn(self, stage: Stage) -> None:
        settings, known, images = self.settings, stage.known, self.memory.with_stage(stage)
        teacher = self.teacher() if known else None
        prior = (torch.tensor(images.labels).bincount() / len(images)).log().to(self.engine.device)
        weight = settings.distillation * known / len(stage.new)

        def terms(features: Tensor, labels: Tensor, taught: Tensor) -> list[Tensor]:
            logits = self.head(features)
            ce = F.cross_entropy(logits + prior, labels)
            return (
                [ce, distillation(logits[:, :known], taught, settings.temperature)]
                if known
                else [ce]
            )

        def loss(batch: Batch) -> LossOutput:
            features = self.net(batch.pixels)
            taught = teacher(batch.pixels)[:, :known] if teacher else features[:, :0]
            ce, *kd = terms(features, batch.labels, taught)
            named = {"ce": ce, "kd": weight * kd[0]} if kd else {"ce": ce}
            return LossOutput(named, outputs={"features": features, "taught": taught})

        trainer, grown = self.trainer(stage), torch.zeros_like(prior)
        for batch in trainer.batches(images.augmented()):
            gradients = trainer.gradients(loss, batch)
            features, taught = gradients.outputs["features"], gradients.outputs["taught"]
            with torch.enable_grad():
                ce, *kd = map(self._rows_of, terms(features, batch.labels, taught))
            grown += ce[:, :-1].norm(dim=1)
            rows = self._balance(grown.clamp(min=TINY), known)[:, None] * ce
            if kd and (trainer.epoch or trainer.position):  # at first its gradient is only rounding
                rows += rows[:, :-1].norm() * kd[0] / kd[0][:, :-1].norm().clamp(min=TINY)
            gradients.tensors.update({"head.weight": rows[:, :-1], "head.bias": rows[:, -1]})
            trainer.apply(gradients)
        self.memory.update(stage, self.encode)

    def _rows_of(self, term: Tensor) -> Tensor:
        """(classes, D + 1): the gradient of each class's weights and bias."""
        head = [self.head.weight, self.head.bias]
        return torch.column_stack(torch.autograd.grad(term, head, retain_graph=True))

    def _balance(self, grown: Tensor, known: int) -> Tensor:
        """ω, from the summed lengths of each class's gradients so far."""
        old, new = grown[:known], grown[known:]
        if not known:
            return new.min() / new
        ratio = new.mean() / old.mean()
        damped = ratio * math.exp(-self.settings.attenuation * known / len(grown))
        return torch.cat(
            [ratio.clamp(max=1) * old.min() / old, damped.clamp(max=1) * new.min() / new]
        )
