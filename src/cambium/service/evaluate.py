"""A model against labelled photos that it has not learnt."""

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
    """Percentages. Accuracy is that of the best class, on the photos of known classes."""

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
    """Readable photos: the test split of data that has one, and otherwise all of it."""

    def __init__(
        self, model: Model, data: Any, skip_unreadable: bool = False, **read_options: Any
    ) -> None:
        train, test = model.read(data, "test", **read_options)
        (self.images,), _ = model.engine.screen(test or train, skip=skip_unreadable)
        duplicates.under_several_labels(self.images)

    def truth(self, model: Model) -> np.ndarray:
        """Each photo's label in the model, former names included; -1 for a class that it lacks."""
        labels = {names.key(name): label for label, name in enumerate(model.classes)}
        former = {old: labels.get(names.key(new), -1) for old, new in model.retired.renamed.items()}
        labels = former | labels
        of_class = np.array([labels.get(names.key(name), -1) for name in self.images.classes])
        return of_class[self.images.labels]

    def learnt(self, model: Model) -> np.ndarray:
        """True for each photo that the model has learnt under this very class."""
        keys = model.keys_of(self.images)
        rows, labels = model.ledger.rows_of(keys), model.ledger.labels
        pairs = zip(keys, self.truth(model), strict=True)
        return np.array([label in labels[rows.get(key.pixels, [])] for key, label in pairs])

    def right(self, model: Model) -> np.ndarray:
        if not model.classes:
            return np.zeros(len(self.images), bool)
        return _Answers(model, self.images).best == self.truth(model)


class _Answers:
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
    """Measures a model on labelled photos; of data with splits, on the test split.

    `data` and the `read_options` are as for `Model.learn`, and `unknown` as for `Model.predict`.
    """
    least = None if unknown is None else model.calibration.threshold(unknown)
    holdout = Holdout(
        model, data if labels is None else (data, labels), skip_unreadable, **read_options
    )
    images, truth = holdout.images, holdout.truth(model)
    known = truth >= 0
    if not known.any() and least is None:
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
        false_rejections=None if least is None else metrics.percent(answers.tops[known] < least),
        false_acceptances=None if least is None else metrics.percent(answers.tops[~known] >= least),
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
    """Fits the confidence and the unknown threshold to held-out photos, and returns their number.

    It uses the photos of known classes that the model has not learnt. A method whose state is sums
    stores their features, and is calibrated on them again whenever it changes.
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
