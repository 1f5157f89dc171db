"""iCaRL: exemplars and distillation from the previous stage's net.

Rebuffi, Kolesnikov, Sperl and Lampert, "iCaRL: Incremental Classifier and Representation
Learning", arXiv 1611.07725.
"""

from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.methods.base.exemplar import ExemplarNetMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.parts.losses import distillation


@register("icarl")
class ICaRL(ExemplarNetMethod):
    """Trains the whole net with exemplars, distilling from its former self."""

    class Settings(ExemplarNetMethod.Settings):
        variant: Literal["pilot", "paper"] = "pilot"
        """`pilot`: softmax losses, and the head predicts. `paper`: sigmoids, and nearest means."""
        temperature: PositiveFloat = 2.0
        """Softens both sides of PILOT's distillation."""

    offers = frozenset({"online-scoring"})
    settings: Settings

    def learn(self, stage: Stage) -> None:
        old = slice(stage.known)
        teacher = self.teacher() if stage.known else None
        absent = ~torch.isin(torch.arange(stage.total), torch.tensor(stage.present))
        absent = absent.to(self.engine.device)

        def softmaxes(batch: Batch) -> dict[str, Tensor]:
            logits = self.logits(batch.pixels)
            terms = {"ce": F.cross_entropy(logits, batch.labels)}
            if teacher:
                teacher_logits = teacher(batch.pixels)[:, old]
                terms["kd"] = distillation(
                    logits[:, old], teacher_logits, self.settings.temperature
                )
            return terms

        def sigmoids(batch: Batch) -> dict[str, Tensor]:
            """Return algorithm 3's loss, as a mean over classes. A recurring class is as new."""
            targets = F.one_hot(batch.labels, stage.total).float()
            if teacher:
                targets = torch.where(absent, teacher(batch.pixels).sigmoid(), targets)
            return {"bce": F.binary_cross_entropy_with_logits(self.logits(batch.pixels), targets)}

        images = self.memory.with_stage(stage).augmented()
        if self.settings.variant == "paper":
            # Rows at the means give every class a large logit, which only a softmax ignores.
            self.trainer(stage, start_rows=False).fit(sigmoids, images)
        else:
            self.trainer(stage).fit(softmaxes, images)
        self.memory.update(stage, self.encode)

    def forward(self, inputs: Inputs) -> Scores:
        scores = super().forward(inputs)
        return dict(reversed(scores.items())) if self.settings.variant == "paper" else scores
