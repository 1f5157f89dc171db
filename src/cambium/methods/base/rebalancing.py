"""What BiC and WA share: training whose distillation weighs as much as the old classes do."""

from pydantic import PositiveFloat
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import Named
from cambium.methods.base.exemplar import ExemplarNet
from cambium.parts.losses import distillation


class RebalancingMethod(ExemplarNet):
    class Settings(ExemplarNet.Settings):
        temperature: PositiveFloat = 2.0
        """Softens both sides of the distillation."""

    settings: Settings

    def distil(self, stage: Stage, images: ImageSet) -> None:
        """(1 - λ) CE + λ KD, with λ = n / (n + m) for n old classes and m in the stage."""
        old, share = slice(stage.known), stage.known / (stage.known + len(stage.present))
        teacher = self.teacher() if stage.known else None

        def loss(batch: Batch) -> Named:
            logits = self.logits(batch.pixels)
            terms = {"ce": (1 - share) * F.cross_entropy(logits, batch.labels)}
            if teacher:
                taught = teacher(batch.pixels)[:, old]
                terms["kd"] = share * distillation(
                    logits[:, old], taught, self.settings.temperature
                )
            return terms

        self.trainer(stage).fit(loss, images.augmented())
