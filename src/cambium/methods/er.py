"""Experience replay: each batch of the stream together with one from a reservoir.

Chaudhry et al., "On Tiny Episodic Memories in Continual Learning", arXiv 1902.10486.
"""

from cambium.engine.batches import Batch
from cambium.methods.base.registry import register
from cambium.methods.base.replay import ReplayMethod


@register("er")
class ExperienceReplay(ReplayMethod):
    """Trains on each batch together with a batch from memory. It needs no stages."""

    def observe(self, batch: Batch) -> None:
        self.start_rows_from(batch)
        rng = self.rng()
        self.step(self.plain_loss, self.joined(batch, self.recall(rng), rng))
        self.memory.offer(rng, **self.items(batch))
