"""Experience replay with an asymmetric cross-entropy.

Caccia et al., "New Insights on Reducing Abrupt Representation Change in Online Continual
Learning", arXiv 2104.05025.
"""

import torch
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import Named
from cambium.methods.base.registry import register
from cambium.methods.base.replay import ReplayMethod
from cambium.methods.base.tuning import require_learnable


@register("er-ace")
class AsymmetricReplay(ReplayMethod):
    """Replay in which new images compete only among their own batch's classes."""

    def check(self, stage: Stage) -> None:
        super().check(stage)
        count = len(stage.images)
        # Only replay can teach a class that comes alone, and that takes a second update.
        if self.settings.epochs == 1 and count <= self.settings.batch_size_for(count):
            require_learnable(self.name, stage, self.settings.head_start == "means")

    def observe(self, batch: Batch) -> None:
        self.start_rows(batch)
        rng = self.rng()
        joined = self.join(batch, self.recall(rng), rng, self.engine.view)
        absent = joined.labels.new_zeros(len(joined), self.output_count, dtype=torch.bool)
        absent[: len(batch)] = True
        absent[: len(batch), batch.labels] = False
        self.step(self.loss, joined.with_extras(absent=absent))
        self.remember(batch, rng)

    def loss(self, batch: Batch) -> Named:
        """Return the masked cross-entropy of the stream's images, and that of the memory's."""
        logits = self.logits(batch.pixels).masked_fill(batch.extras["absent"], -torch.inf)
        each = F.cross_entropy(logits, batch.labels, reduction="none")
        means = each @ batch.extras["parts"] / len(batch)
        return dict(zip(("ce", "replay"), means.unbind(), strict=False))
