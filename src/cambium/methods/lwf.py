"""Learning without forgetting: on the new images, keep answering as the old net does.

Li and Hoiem, "Learning without Forgetting", arXiv 1606.09282.
"""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import Loss, Named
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

    forgets = True  # no image ever sets an old class against a new one
    settings: Settings

    def learn(self, stage: Stage) -> None:
        loss = self.taught_loss(stage) if stage.known else self.plain_loss
        self.trainer(stage).fit(loss, stage.images.augmented())

    def taught_loss(self, stage: Stage) -> Loss:
        teacher = self.teacher()

        def loss(batch: Batch) -> Named:
            return self.terms(stage, self.logits(batch.pixels), teacher(batch.pixels), batch.labels)

        return loss

    def terms(self, stage: Stage, logits: Tensor, taught: Tensor, labels: Tensor) -> Named:
        settings = self.settings
        heads = sorted(set(self.totals[:-1])) if settings.per_head else [stage.known]
        ce = self.cross_entropy(logits, labels)
        kd = settings.strength * distillation_by_head(logits, taught, heads, settings.temperature)
        if settings.by_stage_count:
            share = 1 / (stage.index + 1)
            ce, kd = share * ce, (1 - share) * settings.temperature**2 / len(heads) * kd
        return {"ce": ce, "kd": kd}
