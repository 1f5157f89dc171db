"""Teaching a method one batch at a time, with no word of where a stage ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.core import Engine, Loader
from cambium.engine.loading import Batch, to_device
from cambium.errors import UnsuitableError
from cambium.methods.base import Method, StreamMethod
from cambium.model.learner import Learner


def require_streams(method: type[Method] | Method) -> None:
    if method.needs & {"boundaries", "new-classes"}:
        raise UnsuitableError(
            f"{method.name} must be told where each stage ends, so it cannot learn from a stream. "
            "These can: er, er-ace, der-dark, derpp, lda, simplecil and the default method."
        )


class Stream:
    """Images to be shown in any order. A learner keeps no ledger of them."""

    def __init__(self, engine: Engine, images: ImageSet) -> None:
        self.engine, self.images = engine, images.with_view(engine.view)

    def feed(
        self, learner: Learner, rows: Sequence[np.ndarray], predicting: bool = False
    ) -> Iterator[np.ndarray | None]:
        """Yields after each batch; if `predicting`, whether each image was named rightly before.

        A class joins the learner with its first image.
        """
        method, labels, classes = learner.method, self._labels_in(learner), tuple(learner.classes)
        streams = isinstance(method, StreamMethod)
        batches = self._load(rows) if streams else [None] * len(rows)
        for chosen, batch in zip(rows, batches, strict=True):
            own, right, known = self.images.labels[chosen], None, len(classes)
            if predicting:
                right = self._predict(learner, chosen, batch) == labels[own]
                right &= labels[own] >= 0
            if labels[own].min() < 0:
                learner.admit([self.images.classes[c] for c in np.unique(own[labels[own] < 0])])
                labels, classes = self._labels_in(learner), tuple(learner.classes)
            images = self.images.subset(chosen) if batch is None else batch.images
            images = ImageSet(images.sources, labels[own], classes, images.view)
            if batch is not None and isinstance(method, StreamMethod):
                numbered = to_device(torch.from_numpy(images.labels), self.engine.device)
                method.observe(replace(batch, labels=numbered, images=images))
            else:
                stage = Stage(self.engine.stage, known, len(classes), learner.plan, images=images)
                method.learn(stage)
            yield right

    @cached_property
    def _load(self) -> Loader:
        return self.engine.loader(self.images)

    def _labels_in(self, learner: Learner) -> np.ndarray:
        """The learner's label for each class of the images; -1 for those that it lacks."""
        known = {names.key(name): label for label, name in enumerate(learner.classes)}
        return np.array([known.get(names.key(name), -1) for name in self.images.classes])

    def _predict(self, learner: Learner, rows: np.ndarray, batch: Batch | None) -> np.ndarray:
        if not learner.classes:
            return np.full(len(rows), -1)
        scores = (
            learner.scores(self.images.subset(rows))
            if batch is None
            else learner.method.scores_now(batch.pixels)
        )
        return next(iter(scores.values())).argmax(1).cpu().numpy()
