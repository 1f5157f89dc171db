"""Scoring and naming images with a model as it was at one moment."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cambium import progress
from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.objects import read_unlabelled
from cambium.data.view import View
from cambium.engine.hardware import return_freed_memory
from cambium.errors import CambiumError, suggestion
from cambium.methods.base.method import Method, NamedScores, Scores
from cambium.model.calibration import Calibration

CACHED_FROM = 16  # smaller requests to `predict` bypass the cache: a server would litter it
MOST_ROWS, FEWEST_ROWS, BLOCK_VALUES = 4096, 512, 2**21  # of a block of scores
TRIMMED_BLOCKS = 8  # of the largest scores, between two returns of memory


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image."""

    label: str | None
    """The best class. It is None only for an unknown image, and only if a rate was asked for."""
    confidence: float
    """The probability of the best class. It is low for an image that is unlike every class."""
    top: list[tuple[str, float]] = field(repr=False)
    """The best classes and their probabilities, even for an unknown image."""
    path: str = field(repr=False, compare=False)
    """The file, or the image's position in the request."""
    unknown: bool | None = None
    """Whether the image is unlike every class; None if the model is not calibrated."""


@dataclass(frozen=True)
class Predictor:
    """A snapshot of a model that only predicts. Any number of threads may share one.

    `Model.predictor` makes it, and nothing that the model learns later reaches it.

    Example:
        ```python
        predictor = model.predictor()
        model.learn("delivery")  # Meanwhile other threads call predictor.predict.
        predictor = model.predictor()
        ```
    """

    method: Method = field(repr=False)
    view: View = field(repr=False)
    classes: tuple[str, ...]
    calibration: Calibration = field(default_factory=Calibration, repr=False)

    def predict(
        self,
        images: Any,
        *,
        top_k: int = 1,
        unknown: float | None = None,
        among: Iterable[str] | None = None,
        skip_unreadable: bool = False,
    ) -> list[Prediction]:
        """Name the class of each image, as `Model.predict` does."""
        if top_k < 1:
            raise CambiumError(f"top_k is at least 1, not {top_k}.")
        rate = self.calibration.default_rate if unknown is None else unknown
        threshold = -np.inf if rate is None else self.calibration.threshold(rate)
        allowed = self._allowed(among)
        inputs = read_unlabelled(images)
        if skip_unreadable or len(inputs) >= CACHED_FROM:  # a long job fails before it starts
            (inputs,), _ = self.method.engine.validator.check(
                inputs, skip=skip_unreadable, quick=True
            )
        predictions = []
        for block, scores in self.main_scores(inputs):
            scores = scores.masked_fill(~allowed, -torch.inf)
            order = scores.topk(min(top_k, int(allowed.sum()))).indices
            probabilities = self.calibration.probabilities(scores).gather(1, order).tolist()
            are_known = (scores.amax(1) >= threshold).tolist()
            rows = zip(block.sources, order.tolist(), probabilities, are_known, strict=True)
            for source, labels, shares, is_known in rows:
                top = [(self.classes[c], share) for c, share in zip(labels, shares, strict=True)]
                label = top[0][0] if is_known or unknown is None else None
                is_unknown = None if rate is None else not is_known
                predictions.append(Prediction(label, top[0][1], top, source.name, is_unknown))
        return predictions

    def scores(self, images: ImageSet, remember: bool = True) -> NamedScores:
        """Return the method's named scores, each (images, classes) on the CPU.

        With `remember`, the images' features are looked up in the cache and added to it.
        """
        if not self.classes:
            raise CambiumError("The model has not learnt any class yet.")
        engine = self.method.engine
        images = images.with_view(self.view)
        features = {
            name: engine.features(images, encoder, remember)
            for name, encoder in self.method.encoders().items()
        }

        def score(pixels: Tensor | None, rows: slice) -> Scores:
            inputs = {name: values[rows].to(engine.device) for name, values in features.items()}
            return self.method(inputs if pixels is None else inputs | {"pixels": pixels})

        if self.method.reads_pixels:
            return NamedScores(engine.score(score, images))
        with torch.no_grad():
            starts = range(0, len(images), MOST_ROWS)
            parts = [score(None, slice(start, start + MOST_ROWS)) for start in starts]
        return NamedScores({n: torch.cat([part[n].cpu() for part in parts]) for n in parts[0]})

    def scores_in_blocks(
        self, images: ImageSet, remember: bool = True
    ) -> Iterator[tuple[slice, NamedScores]]:
        """Yield `scores` for consecutive rows, as many images of many classes would not fit."""
        size = min(MOST_ROWS, max(FEWEST_ROWS, BLOCK_VALUES // max(1, len(self.classes))))
        shown = self.method.engine.progress and len(images) > size
        with progress.bar("All images", len(images), shown) as advance:
            for start in range(0, len(images), size):
                rows = slice(start, min(start + size, len(images)))
                yield rows, self.scores(images.subset(rows), remember)
                advance(rows.stop - start)
                if size == FEWEST_ROWS and rows.stop % (TRIMMED_BLOCKS * size) == 0:
                    return_freed_memory()

    def main_scores(self, images: ImageSet) -> Iterator[tuple[ImageSet, Tensor]]:
        """Yield blocks of the images, each with the scores that predict."""
        for rows, scores in self.scores_in_blocks(images, len(images) >= CACHED_FROM):
            yield images.subset(rows), scores.prediction

    def _allowed(self, among: Iterable[str] | None) -> Tensor:
        """Return a mask of the classes that may be predicted."""
        allowed = torch.full((len(self.classes),), among is None)
        if among is not None:
            allowed[labels_named(among, self.classes)] = True
            if not allowed.any():
                raise CambiumError("Name at least one class to predict among.")
        return allowed


def labels_named(wanted: str | Iterable[str], classes: Sequence[str]) -> list[int]:
    """Return the label of each name that a user gave, and refuse one that is no class."""
    labels = {names.key(name): label for label, name in enumerate(classes)}
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    for name in wanted:
        if names.key(name) not in labels:
            raise CambiumError(f"The model has no class {name!r}.{suggestion(name, classes)}")
    return [labels[names.key(name)] for name in wanted]
