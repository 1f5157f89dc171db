"""The base class of the methods that mix each batch of a stream with batches from a reservoir."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from cambium.data.augmenting import augment
from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.data.transfers import to_device
from cambium.data.view import View
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Loss, Named
from cambium.engine.optimising import Optimiser
from cambium.engine.step import Gradients
from cambium.engine.trainer import Trainer
from cambium.methods.base.finetune import NetMethod, current_logits
from cambium.methods.base.method import Inputs, Need, Scores, StreamMethod
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.nets import kernels
from cambium.parts.head_init import imprint
from cambium.parts.heads import LinearHead
from cambium.parts.memory import Policy, Reservoir


class ReplayMethod(StreamMethod):
    """A stream method with a net, a linear head and a reservoir. A subclass implements `observe`.

    The memory holds the clean view's bytes. Stream and replay are both augmented from those.
    """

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
    from_scratch = AS_PUBLISHED | {"lr": 0.03, "momentum": 0}
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine, head: LinearHead | None = None) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy()
        self.head = head or LinearHead(engine.backbone.width)
        self.optimiser = Optimiser(settings)
        self.memory = Reservoir(settings.memory_size, settings.memory)
        self.trainer = Trainer(engine, self, settings, "stream", self.optimiser)
        self.classes_seen = 0
        self._unstarted: set[int] = set()  # the classes whose rows still wait for their means
        # Loading grows the head again, but the saved rows have all been started.
        self.register_load_state_dict_post_hook(_forget_unstarted)  # type: ignore[no-untyped-call]

    def grow(self, layout: Layout) -> None:
        self.head.grow(self.settings.head_size(layout))
        self.classes_seen = layout.total
        if self.settings.head_start == "means":
            self._unstarted.update(layout.new)

    def learn(self, stage: Stage) -> None:
        self.start_stage(stage)
        for batch in self.trainer.batches(stage.images):
            self.observe(batch)

    def start_stage(self, stage: Stage) -> list[int]:
        """Make a whole stage's trainer, start its new classes' rows, and return those classes."""
        training = self.settings.at(stage.index)
        self.trainer = Trainer(self.engine, self, training, "stream", self.optimiser)
        if not self.settings.starts_at_means(self.engine):
            return []
        self.settings.start_rows(self.head, stage.images, stage.known, self.encode)
        classes = [label for label in stage.present if label >= stage.known]
        self._unstarted.difference_update(classes)
        return classes

    def start_rows(self, batch: Batch) -> list[int]:
        """Start the rows of the classes that this batch is the first to show, and return them."""
        if not self._unstarted:
            return []
        labels = batch.labels.cpu().numpy()
        new = np.flatnonzero(np.isin(labels, list(self._unstarted)))
        if not len(new):
            return []
        features = torch.cat([*self.engine.map_micro_batches(self.net, batch.pixels[new])])
        started = [label for label in range(self.classes_seen) if label not in self._unstarted]
        imprint(self.head, features, labels[new], old=started)
        classes = np.unique(labels[new]).tolist()
        self._unstarted.difference_update(classes)
        return classes

    def rng(self) -> np.random.Generator:
        """Return the generator for the next batch."""
        return self.engine.rng_at(self.memory.offered, "replay")

    def recall(self, rng: np.random.Generator) -> list[Named]:
        """Draw one batch from the memory, or none if it is empty."""
        if not len(self.memory):
            return []
        items = self.memory.sample(self.settings.replay_size or self.settings.batch_size, rng)
        return [{name: to_device(values, self.engine.device) for name, values in items.items()}]

    def join(
        self, batch: Batch, recalled: list[Named], rng: np.random.Generator, view: View
    ) -> Batch:
        """Join the stream's batch and the recalled ones, augmented under `view`, for one pass.

        `(values * extras["parts"][:, k]).mean()` is the mean over part k; the stream's is part 0.
        """
        parts = [_as_items(batch), *recalled]
        pixels, labels = (torch.cat([part[key] for part in parts]) for key in ("pixels", "labels"))
        weights = _part_weights(tuple(part["labels"].shape[0] for part in parts), pixels.device)
        return Batch(view.normalise(augment(pixels, view, rng)), labels, extras={"parts": weights})

    def step(self, loss: Loss, batch: Batch) -> Gradients:
        """Make one update, and return its gradients with the loss's terms and outputs."""
        gradients = self.trainer.gradients(loss, batch)
        self.trainer.apply(gradients)
        return gradients

    def remember(self, batch: Batch, rng: np.random.Generator, **extras: Tensor) -> None:
        """Offer the stream's batch to the memory, with further tensors for each image."""
        self.memory.offer(rng, **_as_items(batch), **extras)

    def logits(self, pixels: Tensor) -> Tensor:
        """Run the net and the head."""
        return self.head(self.net(pixels))

    def memory_logits(self) -> Tensor:
        """Return the logits that the net now gives each stored image, in the memory's order."""
        pixels = self.memory.tensors["pixels"][: len(self.memory)]
        logits = []
        for part in pixels.split(self.settings.batch_size):
            normalised = self.engine.view.normalise(part.to(self.engine.device))
            logits.append(self.scores_now(normalised)["head"])
        return torch.cat(logits)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(inputs["features"])[:, : self.classes_seen]}

    def scores_now(self, pixels: Tensor) -> Scores:
        """Score a batch in the middle of a stream."""
        with torch.no_grad(), kernels.computing_in(self.engine.hardware.dtype):
            return {"head": self.logits(pixels)[:, : self.classes_seen]}

    @property
    def output_count(self) -> int:
        """The number of the head's rows, planned classes included."""
        return len(self.head.weight)

    def outputs(self, images: ImageSet) -> Tensor:
        """Return the logits of all the head's rows, on the CPU."""
        return current_logits(self.engine, self.net, self.head, images)


def _as_items(batch: Batch) -> Named:
    """Return the batch as the memory holds it."""
    if batch.decoded is None:
        raise ValueError("A stream's batch must be under the clean view.")
    return {"pixels": batch.decoded, "labels": batch.labels}


def _forget_unstarted(method: ReplayMethod, incompatible_keys: object) -> None:
    method._unstarted.clear()


@lru_cache(64)
def _part_weights(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    columns = (torch.full((size, 1), sum(sizes) / size) for size in sizes)
    return to_device(torch.block_diag(*columns), device)
