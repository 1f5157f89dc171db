"""Experience replay: each batch of the stream together with one from a reservoir.

Chaudhry et al., "On Tiny Episodic Memories in Continual Learning", arXiv 1902.10486.
"""

from torch.nn import functional as F

from cambium.engine.batches import Batch
from cambium.engine.loss_output import Named
from cambium.methods.base.registry import register
from cambium.methods.base.replay import ReplayMethod


@register("er")
class ExperienceReplay(ReplayMethod):
    """Trains on each batch together with a batch from memory. It needs no stages."""

    def observe(self, batch: Batch) -> None:
        self.start_rows(batch)
        rng = self.rng()
        self.step(self.loss, self.join(batch, self.recall(rng), rng, self.engine.view))
        self.remember(batch, rng)

    def loss(self, batch: Batch) -> Named:
        """Return one mean of the cross-entropy over the stream's and the memory's images."""
        return {"ce": F.cross_entropy(self.logits(batch.pixels), batch.labels)}
