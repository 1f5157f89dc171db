"""Guarding an update: the old classes' accuracy on held-out photos, in all and class by class."""

from dataclasses import dataclass

import numpy as np

from cambium import metrics
from cambium.errors import CambiumError, some
from cambium.model.model import Model
from cambium.service.evaluate import Holdout

FALSE_ALARMS = 0.05  # the share of harmless updates that the test of all classes together may stop
LEAST_FLIP_RATE = 0.01  # of the photos, which even a harmless update may turn from right to wrong


@dataclass(frozen=True)
class ClassLoss:
    """An old class that the update makes worse. Recalls are in percent."""

    name: str
    before: float
    after: float
    photos: int
    passed: bool
    """False if it loses more than is allowed, and more than chance explains with so few photos."""

    def __str__(self) -> str:
        return f"{self.name} from {self.before:.0f}% to {self.after:.0f}% of {self.photos}"


@dataclass(frozen=True)
class Check:
    """Accuracies in percent, on held-out photos."""

    before: float | None
    after: float | None
    """Both on the photos of classes that the model had before, if it had any."""
    photos: int
    new_classes: float | None
    left_out: int
    """Photos that the model has learnt, or whose class it lacks."""
    passed: bool
    losses: list[ClassLoss]
    """Every old class that loses: those that fail first, and then the worst first."""

    def reason(self, max_drop: float) -> str:
        """Say in a sentence why the check failed."""
        allowed = f"by more than the {max_drop:g} points that --max-drop allows"
        if failed := [str(loss) for loss in self.losses if not loss.passed]:
            return f"Recall would fall {allowed}: {some(failed)}."
        return (
            f"Accuracy on the old classes would fall from {self.before:.1f}% to "
            f"{self.after:.1f}%, {allowed}: {some(list(map(str, self.losses)))}."
        )


class Checker:
    """Scores the holdout when it is made, before an update, and again for its verdict."""

    def __init__(self, model: Model, holdout: Holdout) -> None:
        self.model, self.holdout = model, holdout
        self.old_classes = model.classes
        self.old_labels = holdout.truth(model)
        self.was_right = holdout.right(model)
        self._require_old_photos(self.old_labels >= 0)

    def verdict(self, max_drop: float) -> Check:
        unseen = ~self.holdout.learnt(self.model)
        old = (self.old_labels >= 0) & unseen
        new = (self.old_labels < 0) & (self.holdout.truth(self.model) >= 0) & unseen
        self._require_old_photos(old)
        right = self.holdout.right(self.model)
        before, after = self.was_right[old], right[old]
        losses = class_losses(self.old_classes, self.old_labels[old], before, after, max_drop)
        holds_overall = 100 * (int(before.sum()) - int(after.sum())) <= max_drop * int(old.sum())
        return Check(
            before=metrics.percent(before),
            after=metrics.percent(after),
            photos=int(old.sum()),
            new_classes=metrics.percent(right[new]),
            left_out=int((~old & ~new).sum()),
            passed=holds_overall and all(loss.passed for loss in losses),
            losses=losses,
        )

    def _require_old_photos(self, old: np.ndarray) -> None:
        if self.old_classes and not old.any():
            raise CambiumError(
                "The check needs photos of the model's old classes that it has not learnt, and the "
                "holdout has none."
            )


def class_losses(
    classes: list[str], labels: np.ndarray, before: np.ndarray, after: np.ndarray, max_drop: float
) -> list[ClassLoss]:
    """List the classes that lose. `before` and `after` are true for the photos that are right.

    One photo of six is 17 points, so a class fails only if chance does not explain its loss. A
    harmless update flips photos both ways, so the share that turns right estimates how many turn
    wrong by chance. The binomial test is corrected for the number of classes, as by Bonferroni.
    """
    photos = np.bincount(labels, minlength=len(classes))
    right_before = np.bincount(labels[before], minlength=len(classes))
    right_after = np.bincount(labels[after], minlength=len(classes))
    turned_right = max(1, int((after & ~before).sum()))  # few photos cannot show a low rate
    flip_rate = max(LEAST_FLIP_RATE, turned_right / max(1, len(labels)))
    level = FALSE_ALARMS / max(1, int(np.count_nonzero(photos)))
    losses = []
    for label in np.flatnonzero(right_after < right_before):
        count, lost = int(photos[label]), int(right_before[label] - right_after[label])
        fails = 100 * lost > max_drop * count and _binomial_tail(lost, count, flip_rate) < level
        was, now = 100 * int(right_before[label]) / count, 100 * int(right_after[label]) / count
        losses.append(ClassLoss(classes[label], was, now, count, passed=not fails))
    return sorted(losses, key=lambda loss: (loss.passed, loss.after - loss.before))


def _binomial_tail(least: int, trials: int, rate: float) -> float:
    """Return the probability of at least so many successes."""
    from scipy.special import bdtrc  # imported late, since most updates do not need it

    return float(bdtrc(least - 1, trials, rate))
