"""Learning without forgetting: on the new images, keep answering as the old net does.

Li and Hoiem, "Learning without Forgetting", arXiv 1606.09282.
"""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import Named
from cambium.methods.base.finetune import NetMethod, Softmax
from cambium.methods.base.registry import register
from cambium.parts.losses import distillation_by_head


@register("lwf")
class LwF(NetMethod):
    """Distils the previous stage's net on the new images, and stores none."""

    class Settings(NetMethod.Settings):
        softmax: Softmax = "current"
        strength: NonNegativeFloat = 1.0
        """λ, the weight of the distillation."""
        temperature: PositiveFloat = 2.0
        """Softens both sides of it."""
        per_head: bool = False
        """A softmax for each old stage, as in the paper, rather than one over all old classes."""
        by_stage_count: bool = False
        """Weigh the two terms 1/t and (1 - 1/t) τ² in stage t, as van de Ven and Tolias do."""

    offers = frozenset({"online-scoring"})
    forgets = True  # no image ever sets an old class against a new one
    settings: Settings

    def learn(self, stage: Stage) -> None:
        teacher = self.teacher() if stage.known else None

        def loss(batch: Batch) -> Named:
            logits = self.logits(batch.pixels)
            ce = self.cross_entropy(logits, batch.labels)
            if teacher is None:
                return {"ce": ce}
            return lwf_terms(self.settings, self.totals[:-1], ce, logits, teacher(batch.pixels))

        self.trainer(stage).fit(loss, stage.images.augmented())


def lwf_terms(
    settings: LwF.Settings, totals: list[int], ce: Tensor, logits: Tensor, teacher_logits: Tensor
) -> Named:
    """Weigh the cross-entropy and the distillation. `totals` ends each earlier stage's classes."""
    heads = sorted(set(totals)) if settings.per_head else totals[-1:]
    kd = distillation_by_head(logits, teacher_logits, heads, settings.temperature)
    kd = settings.strength * kd
    if settings.by_stage_count:
        share = 1 / (len(totals) + 1)
        ce = share * ce
        kd = (1 - share) * settings.temperature**2 / len(heads) * kd
    return {"ce": ce, "kd": kd}
