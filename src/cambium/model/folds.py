"""Cross-validation from the ledger: a fold is subtracted from the sums, and then scored.

People take several photos of one scene. Folds by chance would keep a near copy of nearly every
held-out photo, and promise far too much. So a class is cut along the direction in which its
photos differ most, which holds similar ones out together.
"""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.methods.statistical import StatisticalMethod
from cambium.model.ledger import Ledger

FOLDS = 4
FEWEST_CLASSES, MOST_CLASSES, ENOUGH_PHOTOS = 20, 100, 4000  # in a sample
ALL_RIVALS = 600  # with more classes, one competes only with those most like it
RIVALS_EACH = 6
POWER_STEPS = 16


class Trial:
    """The photos of `classes`, each of which has two or more, against the classes `rivals`."""

    def __init__(
        self, method: StatisticalMethod, ledger: Ledger, classes: list[int], rivals: list[int]
    ) -> None:
        self.columns = np.union1d(classes, rivals).astype(np.int64)
        """The class of each column of the scores."""
        self._method = method.among(torch.tensor(self.columns))
        rows = np.flatnonzero(np.isin(ledger.labels, classes))
        rows = rows[np.lexsort((ledger.ranks[rows], ledger.labels[rows]))]
        self.labels = np.searchsorted(self.columns, ledger.labels[rows])
        """The column of each photo's class."""
        self._features = ledger.features(rows)
        sizes = np.unique(self.labels, return_counts=True)[1].tolist()
        self._places = np.concatenate([_places(x) for x in self._features.split(sizes)])

    def scores(self, folds: int = FOLDS) -> Tensor:
        """(photos, columns), each row from a model that has not learnt the photo's fold."""
        scores, fold_of = torch.empty(len(self.labels), len(self.columns)), self._places * folds
        for fold in np.unique(fold_of.astype(int)):
            held = np.flatnonzero(fold_of.astype(int) == fold)
            rest, features = self._method.among(), self._features[held]
            rest.statistics.add(features, self.labels[held], sign=-1)
            scores[held] = rest.score(features)
        return scores


def testable(ledger: Ledger, classes: int) -> np.ndarray:
    """True for each class with a photo to hold out and another to keep."""
    return ledger.counts(classes) >= 2


def sample(ledger: Ledger, ordered: Iterable[int]) -> list[int]:
    """As many of the first classes as an estimate needs, which bounds its time."""
    first = list(ordered)[:MOST_CLASSES]
    totals = accumulate(ledger.counts(max(first, default=0) + 1)[first])
    return first[: max(FEWEST_CLASSES, sum(total <= ENOUGH_PHOTOS for total in totals))]


def similarities(method: StatisticalMethod, classes: list[int]) -> Tensor:
    """The scores of these classes' means, (len(classes), all classes)."""
    statistics = method.statistics
    return method.score(statistics.sums[classes] / statistics.counts[classes, None])


def rivals(method: StatisticalMethod, classes: list[int]) -> list[int]:
    count = len(method.statistics.counts)
    if count <= ALL_RIVALS:
        return list(range(count))
    nearest = similarities(method, classes).topk(max(RIVALS_EACH, ALL_RIVALS // len(classes)))
    return nearest.indices.unique().tolist()


def _places(features: Tensor) -> np.ndarray:
    """Each photo's rank along the first principal component, as a fraction below 1."""
    x = F.normalize(features.float())
    x -= x.mean(0)
    direction = x[0]
    for _ in range(POWER_STEPS):
        direction = F.normalize(x @ direction @ x, dim=0)
    return (np.argsort(np.argsort((x @ direction).numpy(), kind="stable")) + 0.5) / len(x)
