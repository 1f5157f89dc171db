"""CoFiMA: SLCA, with each stage's weights averaged with the former by their Fisher information.

Marouf, Roy, Tartaglione and Lathuilière, "Weighted Ensemble Models Are Strong Continual Learners",
arXiv 2312.08977.
"""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.engine.state import NamedTensors
from cambium.engine.step import TrainableParts
from cambium.engine.trainer import Trainer
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.methods.slca import SLCA


@register("cofima")
class CoFiMA(AlignedMethod):
    """SLCA, averaging each stage's weights with the former ones by Fisher information."""

    class Settings(SLCA.Settings):
        new_share: float = Field(0.4, ge=0, le=1)
        """λ, the share of the newly trained weights."""
        fisher_weighting: bool = True
        """Weight both by their Fisher information. Without it the method is CoMA."""
        most_fisher: PositiveFloat = 1e-4
        """Larger values of it are cut to this."""

    from_scratch = SLCA.from_scratch
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy(only=lambda name: settings.net_lr_scale > 0)
        self.fisher = NamedTensors()

    def learn(self, stage: Stage) -> None:
        classifier = nn.Sequential(self.net, self.aligned)
        weights: Named = {**TrainableParts(classifier).trained}
        former = {name: w.detach().clone() for name, w in weights.items()} if stage.index else {}
        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            self.trainer(stage).fit(self.local_loss(stage), stage.images.augmented())
        fisher = self._estimate_fisher(classifier, stage) if self.settings.fisher_weighting else {}
        self._average(weights, former, fisher, stage.known)
        self.fisher.tensors = fisher
        self.update_gaussians(stage, before)
        self.align_head(stage)

    def _estimate_fisher(self, classifier: nn.Module, stage: Stage) -> Named:
        """Return the authors' estimate: the mean over batches of a batch's squared gradient."""

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": F.cross_entropy(classifier(batch.pixels), batch.labels)}

        one_pass = self.settings.replace(epochs=1, drop_last=False)
        trainer = Trainer(self.engine, classifier, one_pass, "fisher")
        sums = {name: torch.zeros_like(w) for name, w in TrainableParts(classifier).trained.items()}
        batches = 0
        for batch in trainer.batches(stage.images.augmented()):
            batches += 1
            for name, gradient in trainer.gradients(loss, batch).tensors.items():
                sums[name].addcmul_(gradient, gradient)
        return {n: s.div_(batches).clamp_(max=self.settings.most_fisher) for n, s in sums.items()}

    @torch.no_grad()
    def _average(self, weights: Named, former: Named, fisher: Named, known: int) -> None:
        """Set θ to (λ F θ + (1 - λ) F' θ') / (λ F + (1 - λ) F'), and free the former θ'."""
        share = self.settings.new_share
        while former:
            name, old_weight = former.popitem()
            shares = torch.full_like(old_weight, share)
            if fisher:
                new = share * fisher[name]
                old = (1 - share) * self.fisher.like(name, old_weight)
                shares = (new / (new + old)).nan_to_num(nan=share)
            if name.startswith("1."):  # the head's new rows have no former self
                shares[known:] = 1
            weights[name].copy_(old_weight.lerp_(weights[name], shares))
