"""CoFiMA: SLCA, with each stage's weights averaged with the former by their Fisher information.

Marouf, Roy, Tartaglione and Lathuilière, "Weighted Ensemble Models Are Strong Continual Learners",
arXiv 2312.08977.
"""

from typing import Any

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
from cambium.methods.base.registry import register
from cambium.methods.slca import SLCA


@register("cofima")
class CoFiMA(SLCA):
    """SLCA, averaging each stage's weights with the former ones by Fisher information."""

    class Settings(SLCA.Settings):
        new_share: float = Field(0.4, ge=0, le=1)
        """λ, the share of the newly trained weights."""
        fisher_weighting: bool = True
        """Weight both by their Fisher information. Without it the method is CoMA."""
        most_fisher: PositiveFloat = 1e-4
        """Larger values of it are cut to this."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.fisher = NamedTensors()
        self._former: Named = {}

    @property
    def whole(self) -> nn.Module:
        return nn.Sequential(self.net, self.aligned)

    def tune(self, stage: Stage) -> None:
        if stage.index:
            self._former = {
                n: p.detach().clone() for n, p in TrainableParts(self.whole).trained.items()
            }
        super().tune(stage)

    def settle(self, stage: Stage) -> None:
        super().settle(stage)
        weights, share = TrainableParts(self.whole).trained, self.settings.new_share
        fisher = self._fisher(stage) if self.settings.fisher_weighting else {}
        with torch.no_grad():
            while self._former:
                name, former = self._former.popitem()
                shares = torch.full_like(former, share)
                if fisher:
                    new, old = share * fisher[name], (1 - share) * self.fisher.like(name, former)
                    shares = (new / (new + old)).nan_to_num(nan=share)
                if name.startswith("1."):  # the new classes' rows have no former self
                    shares[stage.known :] = 1
                weights[name].copy_(former.lerp_(weights[name], shares))
        self.fisher.tensors = fisher

    def _fisher(self, stage: Stage) -> Named:
        """The authors' estimate: the mean over batches of the squared gradient of a batch."""
        whole = self.whole
        trainer = Trainer(
            self.engine, whole, self.settings.replace(epochs=1, drop_last=False), "fisher"
        )

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": F.cross_entropy(whole(batch.pixels), batch.labels)}

        sums = {
            name: torch.zeros_like(weight) for name, weight in TrainableParts(whole).trained.items()
        }
        batches = 0
        for batch in trainer.batches(stage.images.augmented()):
            batches += 1
            for name, gradient in trainer.gradients(loss, batch).tensors.items():
                sums[name].addcmul_(gradient, gradient)
        return {n: s.div_(batches).clamp_(max=self.settings.most_fisher) for n, s in sums.items()}
