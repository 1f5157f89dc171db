"""Teaching a method one batch at a time, with no word of where a stage ends."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from cambium.data.images import ImageSet
from cambium.engine.core import Engine, Loader, Preview
from cambium.errors import UnsuitableError
from cambium.methods.base import Method, StreamMethod
from cambium.model.model import Model


def require_online(method: type[Method], boundaries_given: bool) -> None:
    if not boundaries_given or "online-scoring" not in method.offers:
        if boundaries_given and "boundaries" in method.needs:
            raise UnsuitableError(
                f"{method.name} cannot be scored online: it does not learn batch by batch alone."
            )
        method.require_streams()


class Stream:
    """Images to be shown in any order. A model keeps no ledger of them."""

    def __init__(self, engine: Engine, images: ImageSet) -> None:
        self.engine, self.images = engine, images.with_view(engine.view)

    def feed(
        self, model: Model, rows: Sequence[np.ndarray], preview: Preview | None = None
    ) -> Iterator[None]:
        """Teach the model one batch for each array of rows, and yield after each."""
        batches = self._load(rows) if isinstance(model.method, StreamMethod) else [None] * len(rows)
        for chosen, batch in zip(rows, batches, strict=True):
            images = self.images.subset(chosen) if batch is None else batch.images
            if preview:
                preview(images, batch)
            model.learn_batch(images, batch)
            yield

    @cached_property
    def _load(self) -> Loader:
        return self.engine.loader(self.images)
