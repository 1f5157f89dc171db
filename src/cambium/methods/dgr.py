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
from cambium.engine.loss_output import LossOutput, Named
from cambium.engine.optimising import Schedule
from cambium.methods.base.exemplar import ExemplarNetMethod
from cambium.methods.base.registry import register
from cambium.parts.heads import LinearHead
from cambium.parts.losses import distillation

TINY = 1e-30  # guards the quotients of gradients that vanish


@register("dgr")
class DGR(ExemplarNetMethod):
    """Trains the whole net with exemplars, balancing the head's gradients among the classes."""

    class Settings(ExemplarNetMethod.Settings):
        schedule: Schedule = "cosine"
        weight_decay: NonNegativeFloat = 5e-4
        temperature: PositiveFloat = 2.0
        """Softens both sides of the distillation."""
        distillation: NonNegativeFloat = 1.0
        """λ. Times old over new classes, it is the distillation's weight in the net."""
        attenuation: NonNegativeFloat = 1.0
        """γ: the new classes' gradients shrink by exp(-γ × the old classes' share)."""

    needs = ExemplarNetMethod.needs | {"new-classes"}
    settings: Settings
    head: LinearHead

    def learn(self, stage: Stage) -> None:
        settings = self.settings
        known = stage.known
        images = self.memory.with_stage(stage)
        teacher = self.teacher() if known else None
        # The prior counts the stage's labels in advance, so this method cannot be scored online.
        prior = (torch.tensor(images.labels).bincount() / len(images)).log().to(self.engine.device)
        weight = settings.distillation * known / len(stage.new)

        def head_terms(features: Tensor, labels: Tensor, teacher_logits: Tensor) -> Named:
            logits = self.head(features)
            terms = {"ce": F.cross_entropy(logits + prior, labels)}
            if known:
                terms["kd"] = distillation(logits[:, :known], teacher_logits, settings.temperature)
            return terms

        def loss(batch: Batch) -> LossOutput:
            features = self.net(batch.pixels)
            teacher_logits = teacher(batch.pixels)[:, :known] if teacher else features[:, :0]
            terms = head_terms(features, batch.labels, teacher_logits)
            if known:
                terms["kd"] = weight * terms["kd"]
            return LossOutput(terms, outputs={"features": features, "teacher": teacher_logits})

        trainer = self.trainer(stage)
        grown = torch.zeros_like(prior)
        for batch in trainer.batches(images.augmented()):
            gradients = trainer.gradients(loss, batch)
            outputs = gradients.outputs
            with torch.enable_grad():
                terms = head_terms(outputs["features"], batch.labels, outputs["teacher"])
            ce = self._head_gradient(terms["ce"])
            grown += ce[:, :-1].norm(dim=1)
            rows = self._balance(grown.clamp(min=TINY), known)[:, None] * ce
            if known and (trainer.epoch or trainer.position):  # KD's first gradient is rounding
                kd = self._head_gradient(terms["kd"])
                rows += rows[:, :-1].norm() * kd / kd[:, :-1].norm().clamp(min=TINY)
            gradients.tensors.update({"head.weight": rows[:, :-1], "head.bias": rows[:, -1]})
            trainer.apply(gradients)
        self.memory.update(stage, self.encode)

    def _head_gradient(self, term: Tensor) -> Tensor:
        """Return the gradient of each class's weights and bias, (classes, D + 1)."""
        head = [self.head.weight, self.head.bias]
        return torch.column_stack(torch.autograd.grad(term, head, retain_graph=True))

    def _balance(self, grown: Tensor, known: int) -> Tensor:
        """Return the class weights ω, from the summed lengths of each class's gradients so far."""
        old, new = grown[:known], grown[known:]
        if not known:
            return new.min() / new
        ratio = new.mean() / old.mean()
        damped = ratio * math.exp(-self.settings.attenuation * known / len(grown))
        return torch.cat(
            [ratio.clamp(max=1) * old.min() / old, damped.clamp(max=1) * new.min() / new]
        )
