"""What the methods share that mix each batch of a stream with batches from a reservoir."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.data.transfers import to_device
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Loss, Named
from cambium.engine.trainer import Trainer
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.method import Need, StreamMethod
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.parts.head_init import ImprintableHead, imprint
from cambium.parts.memory import Policy, Reservoir


class ReplayMethod(NetMethod, StreamMethod):
    """The memory holds the clean view's bytes. Stream and replay are augmented from those."""

    class Settings(NetMethod.Settings, StreamMethod.Settings):
        epochs: NonNegativeInt = 1
        batch_size: PositiveInt = 32
        softmax: Literal["seen", "all"] = "seen"
        keep_optimizer: Literal[True] = True
        memory_size: PositiveInt = 500
        """Images in all."""
        memory: Policy = "reservoir"
        """`reservoir` samples the stream evenly; `balanced` evicts from the largest class."""
        replay_size: PositiveInt | None = None
        """Images in a batch from the memory; by default `batch_size`."""

    needs = frozenset[Need]({"stored-images"})
    from_scratch: ClassVar[Mapping[str, Any]] = {**AS_PUBLISHED, "lr": 0.03, "momentum": 0}
    settings: Settings

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = Reservoir(settings.memory_size, settings.memory)
        self.updates = Trainer(engine, self, settings, "stream", self.optimiser)
        self._unstarted: set[int] = set()  # the classes whose rows still wait for their means
        # Loading grows the head again, but the saved rows have all been started.
        self.register_load_state_dict_post_hook(_forget_unstarted)  # type: ignore[no-untyped-call]

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if self.settings.head_start == "means" and isinstance(self.head, ImprintableHead):
            self._unstarted.update(layout.new)

    def start_rows(self, images: ImageSet, known: int) -> None:
        super().start_rows(images, known)
        new = [label for label in images.present if label >= known]
        if self.starts_at_means and new:
            self.rows_started(new)

    def start_rows_from(self, batch: Batch) -> None:
        """Start the rows of classes that the stream shows for the first time, from this batch."""
        if not self._unstarted:
            return
        labels = batch.labels.cpu().numpy()
        new = np.flatnonzero(np.isin(labels, list(self._unstarted)))
        if not len(new):
            return
        features = torch.cat([*self.engine.map_micro_batches(self.net, batch.pixels[new])])
        started = [label for label in range(self.totals[-1]) if label not in self._unstarted]
        imprint(self.head, features, labels[new], old=started)
        self.rows_started(np.unique(labels[new]).tolist())

    def rows_started(self, classes: list[int]) -> None:
        """Note that the rows of these classes have been set to their means."""
        self._unstarted.difference_update(classes)

    def learn(self, stage: Stage) -> None:
        self.updates = self.trainer(stage, "stream")
        for batch in self.updates.batches(stage.images):
            self.observe(batch)

    def rng(self) -> np.random.Generator:
        """The draws for the next batch."""
        return self.engine.rng_at(self.memory.offered, "replay")

    def recall(self, rng: np.random.Generator) -> list[Named]:
        """A batch from the memory, unless that is empty."""
        size = self.settings.replay_size or self.settings.batch_size
        if not len(self.memory):
            return []
        found = self.memory.sample(size, rng)
        return [{name: to_device(values, self.engine.device) for name, values in found.items()}]

    def joined(self, batch: Batch, recalled: list[Named], rng: np.random.Generator) -> Batch:
        """All in one batch, for one pass through the net.

        `(values * extras["parts"][:, k]).mean()` is the mean over part k; the stream's is part 0.
        """
        parts = [self.items(batch), *recalled]
        pixels, labels = (torch.cat([part[key] for part in parts]) for key in ("pixels", "labels"))
        weights = _part_weights(tuple(part["labels"].shape[0] for part in parts), pixels.device)
        return Batch(self.augmented(pixels, rng), labels, extras={"parts": weights})

    def augmented(self, decoded: Tensor, rng: np.random.Generator) -> Tensor:
        """The net's input in training, from the bytes of the clean view."""
        return self.engine.augmented(decoded, rng)

    def items(self, batch: Batch) -> Named:
        """The batch as the memory holds it."""
        if batch.decoded is None:
            raise ValueError("A stream's batch must be under the clean view.")
        return {"pixels": batch.decoded, "labels": batch.labels}

    def stored_logits(self) -> Tensor:
        """The logits that the net now gives each image in the memory, in the memory's order."""
        pixels = self.memory.tensors["pixels"][: len(self.memory)]
        logits = []
        for part in pixels.split(self.settings.batch_size):
            normalised = self.engine.view.normalise(part.to(self.engine.device))
            logits.append(self.scores_now(normalised)["head"])
        return torch.cat(logits)

    def step(self, loss: Loss, batch: Batch) -> Named:
        """One update. Returns the loss's terms and outputs."""
        gradients = self.updates.gradients(loss, batch)
        self.updates.apply(gradients)
        return gradients.terms | gradients.outputs


def _forget_unstarted(method: ReplayMethod, incompatible_keys: object) -> None:
    method._unstarted.clear()


@lru_cache(64)
def _part_weights(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    columns = (torch.full((size, 1), sum(sizes) / size) for size in sizes)
    return to_device(torch.block_diag(*columns), device)
