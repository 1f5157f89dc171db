"""Cross-validation from the ledger: a fold is subtracted from the sums, and then scored.

People take several photos of one scene. Folds by chance would keep a near copy of nearly every
held-out photo, and promise far too much. So a class is cut along the direction in which its
photos differ most, which holds similar ones out together.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.heads.base import CrossValidatable
from cambium.model.calibration import ENOUGH_FOR_UNKNOWN, Calibration
from cambium.model.ledger import Ledger

if TYPE_CHECKING:
    from cambium.model.model import Model

FOLDS = 4
FEWEST_CLASSES, MOST_CLASSES, ENOUGH_PHOTOS = 20, 100, 4000  # in a sample
ALL_CANDIDATES = 600  # with more classes, one competes only with those most like it
CANDIDATES_EACH = 6
POWER_STEPS = 16


class CrossValidator:
    """Scores the photos of `classes`, which have two or more each, against the `candidates`."""

    def __init__(
        self, head: CrossValidatable, ledger: Ledger, classes: list[int], candidates: list[int]
    ) -> None:
        self.columns = np.union1d(classes, candidates).astype(np.int64)
        """The class of each column of the scores."""
        self._head = head.subset(torch.tensor(self.columns))
        rows = np.flatnonzero(np.isin(ledger.labels, classes))
        rows = rows[np.lexsort((ledger.ranks[rows], ledger.labels[rows]))]
        self.labels = np.searchsorted(self.columns, ledger.labels[rows])
        """The column of each photo's class."""
        self._features = ledger.features(rows)
        sizes = np.unique(self.labels, return_counts=True)[1].tolist()
        self._places = np.concatenate([_places(x) for x in self._features.split(sizes)])

    def scores(self, folds: int = FOLDS) -> Tensor:
        """Return (photos, columns), each row from a model that has not learnt the photo's fold."""
        scores, fold_of = torch.empty(len(self.labels), len(self.columns)), self._places * folds
        for fold in np.unique(fold_of.astype(int)):
            held = np.flatnonzero(fold_of.astype(int) == fold)
            rest, features = self._head.subset(), self._features[held]
            rest.remove(features, self.labels[held])
            scores[held] = rest.score(features)
        return scores


def testable(ledger: Ledger, classes: int) -> np.ndarray:
    """Return a mask of the classes with a photo to hold out and another to keep."""
    return ledger.counts(classes) >= 2


def sample(ledger: Ledger, ordered: Iterable[int]) -> list[int]:
    """Return as many of the first classes as an estimate needs, which bounds its time."""
    first = list(ordered)[:MOST_CLASSES]
    totals = accumulate(ledger.counts(max(first, default=0) + 1)[first])
    return first[: max(FEWEST_CLASSES, sum(total <= ENOUGH_PHOTOS for total in totals))]


def similarities(head: CrossValidatable, classes: list[int]) -> Tensor:
    """Return the scores of these classes' means, (len(classes), all classes)."""
    return head.score(head.class_means(classes))


def candidate_classes(head: CrossValidatable, classes: list[int], total: int) -> list[int]:
    """Return the classes that these compete with: all `total`, or of many the most similar."""
    if total <= ALL_CANDIDATES:
        return list(range(total))
    count = max(CANDIDATES_EACH, ALL_CANDIDATES // len(classes))
    return similarities(head, classes).topk(count).indices.unique().tolist()


def recalibrated(model: "Model", before: Calibration) -> Calibration:
    """Calibrate a model that has changed, as far as its stored features allow.

    Held-out photos serve for their classes, and cross-validation for the others. Where neither
    gives as many photos as "unknown" needs, an earlier calibration that did is kept as outdated.
    """
    if not model.classes:
        return Calibration()
    holdout, refitted = model.holdout, Calibration()
    head = model.method.head_that_is(CrossValidatable)
    # The ledger must hold most photos, and no class may come from an imported classifier.
    is_listed = model.can_remove and 2 * len(model.ledger) > sum(model.photos.values())
    can_cross_validate = head is not None and is_listed and not model.imported_classes()
    if head is not None and can_cross_validate:
        is_wanted = holdout.counts(len(model.classes)) == 0
        if len(holdout) < ENOUGH_FOR_UNKNOWN:
            is_wanted[:] = True
        refitted = _cross_validated(head, model.ledger, is_wanted)
    if len(holdout) and model.method.feature_head is not None:
        scores = model.method.feature_head.score(holdout.features(np.arange(len(holdout))))
        held_out = Calibration.fit("holdout", scores, holdout.labels, scores.amax(1))
        refitted = Calibration.pooled([held_out, refitted], "holdout")
    is_reproducible = can_cross_validate and before.basis != "holdout"
    if not is_reproducible and len(refitted.tops) < min(len(before.tops), ENOUGH_FOR_UNKNOWN):
        return before.model_copy(update={"outdated": True})
    return refitted


def _cross_validated(head: CrossValidatable, ledger: Ledger, is_wanted: np.ndarray) -> Calibration:
    """Fit a calibration to a sample of the wanted classes, whatever order they were learnt in."""
    total = len(is_wanted)
    lowest = np.full(total, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, ledger.labels, ledger.ranks)
    order = np.argsort(lowest)
    is_usable = testable(ledger, total) & is_wanted
    classes = sample(ledger, order[is_usable[order]].tolist())
    if not classes:
        return Calibration()
    validator = CrossValidator(head, ledger, classes, candidate_classes(head, classes, total))
    # Halves are further apart than quarters, and about as far as another day's photos are.
    best_scores = validator.scores(2).amax(1)
    return Calibration.fit("cross-validation", validator.scores(), validator.labels, best_scores)


def _places(features: Tensor) -> np.ndarray:
    """Return each photo's rank along the first principal component, as a fraction below 1."""
    x = F.normalize(features.float())
    x -= x.mean(0)
    direction = x[0]
    for _ in range(POWER_STEPS):
        direction = F.normalize(x @ direction @ x, dim=0)
    return (np.argsort(np.argsort((x @ direction).numpy(), kind="stable")) + 0.5) / len(x)
