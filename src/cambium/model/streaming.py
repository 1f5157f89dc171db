"""Teaching a method one batch at a time, with no word of where a stage ends."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.data.transfers import to_device
from cambium.engine.core import Engine, Loader, Preview
from cambium.engine.loading import Batch
from cambium.errors import UnsuitableError
from cambium.methods.base import Method, StreamMethod
from cambium.methods.statistical import StatisticalMethod
from cambium.model.learner import Learner


def require_streams(method: type[Method] | Method) -> None:
    if method.needs & {"boundaries", "new-classes"}:
        raise UnsuitableError(
            f"{method.name} must be told where each stage ends, so it cannot learn from a stream. "
            "These can: er, er-ace, der-dark, derpp, lda, simplecil and the default method."
        )


def require_online(method: type[Method], boundaries_given: bool) -> None:
    if not boundaries_given or "online-scoring" not in method.offers:
        if boundaries_given and "boundaries" in method.needs:
            raise UnsuitableError(
                f"{method.name} cannot be scored online: it does not learn batch by batch alone."
            )
        require_streams(method)


class Stream:
    """Images to be shown in any order. A learner keeps no ledger of them."""

    def __init__(self, engine: Engine, images: ImageSet) -> None:
        self.engine, self.images = engine, images.with_view(engine.view)

    def feed(
        self, learner: Learner, rows: Sequence[np.ndarray], preview: Preview | None = None
    ) -> Iterator[None]:
        """Yields after each batch is learnt. A class joins the learner with its first image."""
        method, labels = learner.method, learner.labels_of(self.images.classes)
        batches = self._load(rows) if isinstance(method, StreamMethod) else [None] * len(rows)
        for chosen, batch in zip(rows, batches, strict=True):
            images = self.images.subset(chosen) if batch is None else batch.images
            known = len(learner.classes)
            if preview:
                preview(images, batch)
            # Whatever cannot be read fails before a class is admitted.
            features = method.encode(images) if isinstance(method, StatisticalMethod) else None
            if len(new := images.labels[labels[images.labels] < 0]):
                learner.admit([images.classes[label] for label in np.unique(new)])
                labels = learner.labels_of(images.classes)
            images = ImageSet(
                images.sources, labels[images.labels], tuple(learner.classes), images.view
            )
            if isinstance(method, StreamMethod) and batch is not None:
                numbered = to_device(torch.from_numpy(images.labels), self.engine.device)
                method.observe(Batch(batch.pixels, numbered, images, {}, batch.decoded))
            elif isinstance(method, StatisticalMethod) and features is not None:
                method.statistics.add(features, images.labels)
            else:
                total = len(learner.classes)
                method.learn(Stage(self.engine.stage, known, total, learner.plan, images=images))
            yield

    @cached_property
    def _load(self) -> Loader:
        return self.engine.loader(self.images)
