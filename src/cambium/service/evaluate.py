"""Measuring and calibrating a model on labelled photos that it has not learnt."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from cambium import metrics
from cambium.data import duplicates, names
from cambium.data.images import ImageSet
from cambium.errors import CambiumError, some
from cambium.model.calibration import FEWEST_PHOTOS
from cambium.model.model import Model


@dataclass(frozen=True)
class Evaluation:
    """How well a model does, in percent. Accuracy counts the photos of known classes only."""

    accuracy: float | None
    per_class: dict[str, float]
    photos: dict[str, int]
    confusions: dict[str, dict[str, int]]
    """For each true class, how often each other class was predicted."""
    calibration_error: float | None
    false_rejections: float | None
    """Photos of known classes that were called unknown, if that was asked for."""
    false_acceptances: float | None
    """Photos of classes never learnt that were given a label."""
    never_learnt: dict[str, int]
    """Classes of the data that the model lacks, with their numbers of photos."""
    already_learnt: int
    """Photos that the model has learnt, which flatter it."""


class Holdout:
    """The readable photos of the data's test split, or of all the data if it has none."""

    def __init__(
        self, model: Model, data: Any, skip_unreadable: bool = False, **read_options: Any
    ) -> None:
        train, test = model.read(data, "test", **read_options)
        (self.images,), _ = model.engine.validator.check(test or train, skip=skip_unreadable)
        duplicates.under_several_labels(self.images)

    def truth(self, model: Model) -> np.ndarray:
        """Return each photo's label in the model, by its name or a former one, or else -1."""
        labels = {names.key(name): label for label, name in enumerate(model.classes)}
        former = {old: labels.get(names.key(new), -1) for old, new in model.retired.renamed.items()}
        labels = former | labels
        of_class = np.array([labels.get(names.key(name), -1) for name in self.images.classes])
        return of_class[self.images.labels]

    def learnt(self, model: Model) -> np.ndarray:
        """Return a mask of the photos that the model has learnt under this very class."""
        keys = model.keys_of(self.images)
        rows, labels = model.ledger.rows_of(keys), model.ledger.labels
        pairs = zip(keys, self.truth(model), strict=True)
        return np.array([label in labels[rows.get(key.pixels, [])] for key, label in pairs])

    def right(self, model: Model) -> np.ndarray:
        """Return a mask of the photos that the model names rightly."""
        if not model.classes:
            return np.zeros(len(self.images), bool)
        return _Answers(model, self.images).best == self.truth(model)


class _Answers:
    """Each image's best score, best class and confidence."""

    def __init__(self, model: Model, images: ImageSet) -> None:
        parts = [
            (*scores.max(1), model.calibration.probabilities(scores).amax(1))
            for _, scores in model.scorer.main_scores(images)
        ]
        self.tops, self.best, self.confidences = map(np.concatenate, zip(*parts, strict=True))


def evaluate(
    model: Model,
    data: Any,
    labels: Any = None,
    *,
    unknown: float | None = None,
    skip_unreadable: bool = False,
    **read_options: Any,
) -> Evaluation:
    """Measure a model on labelled photos; of data with splits, on the test split.

    Args:
        model: The model.
        data: Labelled photos, as for `Model.learn`.
        labels: One class for each image, if `data` is images alone.
        unknown: A false-rejection rate, at which to measure the answer "unknown" too.
        skip_unreadable: Leave out images that cannot be read, instead of failing.
        **read_options: Fields of `ReadOptions`.

    Returns:
        The accuracy in all and for each class, the confusions and the calibration error.

    Example:
        ```python
        print(cambium.evaluate(model, "checks").per_class)
        ```
    """
    threshold = None if unknown is None else model.calibration.threshold(unknown)
    holdout = Holdout(
        model, data if labels is None else (data, labels), skip_unreadable, **read_options
    )
    images, truth = holdout.images, holdout.truth(model)
    known = truth >= 0
    if not known.any() and threshold is None:
        raise CambiumError(f"The model has none of the data's classes: {some(images.classes)}.")
    answers = _Answers(model, images)
    right = (answers.best == truth)[known]
    photos = Counter(np.sort(truth[known]).tolist())
    pairs = Counter(zip(truth[known].tolist(), answers.best[known].tolist(), strict=True))
    confusions: dict[str, dict[str, int]] = {}
    for (label, predicted), count in pairs.most_common():
        if label != predicted:
            confusions.setdefault(model.classes[label], {})[model.classes[predicted]] = count
    return Evaluation(
        accuracy=metrics.percent(right),
        per_class={model.classes[c]: 100 * pairs[c, c] / count for c, count in photos.items()},
        photos={model.classes[label]: count for label, count in photos.items()},
        confusions=confusions,
        calibration_error=metrics.calibration_error(answers.confidences[known], right),
        false_rejections=None
        if threshold is None
        else metrics.percent(answers.tops[known] < threshold),
        false_acceptances=None
        if threshold is None
        else metrics.percent(answers.tops[~known] >= threshold),
        never_learnt=dict(Counter(images.classes[label] for label in images.labels[~known])),
        already_learnt=int(holdout.learnt(model).sum()),
    )


def calibrate(
    model: Model,
    data: Any,
    labels: Any = None,
    *,
    skip_unreadable: bool = False,
    **read_options: Any,
) -> int:
    """Fit a model's confidences and its unknown threshold to held-out photos.

    A frozen method stores their features, and is calibrated on them again whenever it changes.

    Args:
        model: The model, which is changed but not saved.
        data: Labelled photos, as for `evaluate`. Those that the model has learnt, or whose class
            it lacks, are left out.
        labels: One class for each image, if `data` is images alone.
        skip_unreadable: Leave out images that cannot be read, instead of failing.
        **read_options: Fields of `ReadOptions`.

    Returns:
        The number of photos that were used.

    Example:
        ```python
        with cambium.editing("shop", "calibrated") as model:
            cambium.calibrate(model, "checks")
        ```
    """
    data = data if labels is None else (data, labels)
    holdout = Holdout(model, data, skip_unreadable, **read_options)
    truth = holdout.truth(model)
    usable = (truth >= 0) & ~holdout.learnt(model)
    if usable.sum() < FEWEST_PHOTOS:
        raise CambiumError(
            f"Calibrating takes at least {FEWEST_PHOTOS} photos of known classes that the "
            f"model has not learnt; the data has {usable.sum()}."
        )
    model.calibrate_on(holdout.images.subset(usable), truth[usable])
    return int(usable.sum())
