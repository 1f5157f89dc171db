"""From a method's scores to probabilities, and to the answer "unknown"."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveFloat
from torch import Tensor

from cambium import defaults
from cambium.errors import CambiumError
from cambium.methods.base import Method
from cambium.methods.statistical import StatisticalMethod
from cambium.model import folds
from cambium.model.ledger import Ledger

KEPT_SCORES = 999
BISECTIONS, LOG_RANGE = 18, 10
FEWEST_PHOTOS = 10  # that a calibration is fitted to, or says "unknown" by
ENOUGH_PHOTOS = round(1 / defaults.FALSE_REJECTIONS) - 1  # for the default rate
# As shares of the median best score of known photos:
FAMILIAR_FROM, FAMILIARITY_WIDTH = 0.5, 0.12

Basis = Literal["none", "cross-validation", "holdout", "carried over"]


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True)

    basis: Basis = "none"
    temperature: PositiveFloat = 1.0
    """Divides the scores before the softmax."""
    tops: list[FiniteFloat] = []
    """Ascending: the best scores of held-out photos of known classes, or their quantiles."""
    outdated: bool = False
    """Whether the model has changed since, and could not be calibrated again."""

    @classmethod
    def fit(cls, basis: Basis, scores: Tensor, labels: np.ndarray, tops: Tensor) -> Self:
        return cls(basis=basis, temperature=_temperature(scores, labels), tops=_thin(tops.numpy()))

    @classmethod
    def pooled(cls, parts: Sequence["Calibration"], basis: Basis = "carried over") -> Self:
        """Returns one calibration for all the photos that the parts were fitted to."""
        measured = [part for part in parts if part.tops]
        if not measured:
            return cls()
        logs, sizes = zip(*((math.log(p.temperature), len(p.tops)) for p in measured), strict=True)
        return cls(
            basis=basis,
            temperature=math.exp(np.average(logs, weights=sizes)),
            tops=_thin(np.concatenate([part.tops for part in measured])),
            outdated=any(part.outdated for part in measured),
        )

    def probabilities(self, scores: Tensor) -> Tensor:
        """Returns each class's probability. What a row lacks of 1 is that of no class at all."""
        shares = (scores / self.temperature).softmax(1)
        return shares * self.familiarity(scores.amax(1, keepdim=True))

    def familiarity(self, best_scores: Tensor) -> Tensor:
        """Returns 1 for best scores such as known photos have, and falls to 0 below them.

        A softmax only compares classes, so it can be sure about a photo that is like none. The
        factor is a Gaussian tail that begins at half the known photos' median, or at their 5%
        quantile if that is lower.
        """
        median = float(np.median(self.tops)) if self.tops else 0.0
        if not median:
            return torch.ones_like(best_scores)
        edge = min(FAMILIAR_FROM * median, float(np.quantile(self.tops, 0.05)))
        below = (edge - best_scores).clamp(min=0) / (FAMILIARITY_WIDTH * abs(median))
        return (-0.5 * below.square()).exp()

    @property
    def default_rate(self) -> float | None:
        """The false-rejection rate of "unknown" unless one is asked for; None if uncalibrated."""
        if len(self.tops) < FEWEST_PHOTOS:
            return None
        return max(defaults.FALSE_REJECTIONS, 1 / (len(self.tops) + 1))

    def threshold(self, false_rejections: float) -> float:
        """The best score below which this share of new photos of known classes falls.

        A further photo is below the k-th of n with probability k / (n + 1).
        """
        if not 0.001 <= false_rejections < 1:
            raise CambiumError(
                "The false-rejection rate is a share from 0.001 to below 1, such as 0.05, "
                f"not {false_rejections:g}."
            )
        rank = math.floor(false_rejections * (len(self.tops) + 1) + 1e-9)
        if not rank:
            raise CambiumError(
                f"Answering 'unknown' at a rate of {false_rejections:g} takes at least "
                f"{math.ceil(1 / false_rejections - 1e-9) - 1} held-out photos, and this model has "
                f"{len(self.tops)}. Raise the rate, or give photos to `cambium calibrate`."
            )
        return self.tops[min(rank, len(self.tops)) - 1]


def after_change(
    method: Method, ledger: Ledger, holdout: Ledger, before: Calibration
) -> Calibration:
    """Calibrates a model that has changed, as far as its stored features allow.

    Held-out photos serve for their classes, and cross-validation for the others. Where neither
    gives as many photos as "unknown" needs, an earlier calibration that did is kept as outdated.
    """
    if not isinstance(method, StatisticalMethod):
        return _outdated(before)
    classes = len(method.statistics.counts)
    if not classes:
        return Calibration()
    is_held_out = holdout.counts(classes) > 0
    if len(holdout) < ENOUGH_PHOTOS:
        is_held_out[:] = False
    refitted = _cross_validated(method, ledger, ~is_held_out)
    if len(holdout):
        scores = method.score(holdout.features(np.arange(len(holdout))))
        held_out = Calibration.fit("holdout", scores, holdout.labels, scores.amax(1))
        refitted = Calibration.pooled([held_out, refitted], "holdout")
    is_reproducible = before.basis != "holdout" and _can_cross_validate(method, ledger)
    if not is_reproducible and len(refitted.tops) < min(len(before.tops), ENOUGH_PHOTOS):
        return _outdated(before)
    return refitted


def _outdated(calibration: Calibration) -> Calibration:
    return calibration.model_copy(update={"outdated": bool(calibration.tops)})


def _can_cross_validate(method: StatisticalMethod, ledger: Ledger) -> bool:
    """The ledger must hold most photos, and no class may come from an imported classifier."""
    return not method.inherited().any() and 2 * len(ledger) > int(method.statistics.counts.sum())


def _cross_validated(method: StatisticalMethod, ledger: Ledger, wanted: np.ndarray) -> Calibration:
    """Fits to a sample of the classes where `wanted` is true, whatever their order."""
    if not _can_cross_validate(method, ledger):
        return Calibration()
    lowest = np.full(len(wanted), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, ledger.labels, ledger.ranks)
    order = np.argsort(lowest)
    usable = folds.testable(ledger, len(wanted)) & wanted
    classes = folds.sample(ledger, order[usable[order]].tolist())
    if not classes:
        return Calibration()
    trial = folds.Trial(method, ledger, classes, folds.rivals(method, classes))
    # Halves are further apart than quarters, and about as far as another day's photos are.
    return Calibration.fit(
        "cross-validation", trial.scores(), trial.labels, trial.scores(2).amax(1)
    )


def _temperature(scores: Tensor, labels: np.ndarray) -> float:
    """Minimises the cross-entropy, which is convex in 1 / T, by bisection on its slope.

    The targets are smoothed by half a photo, so a few photos without an error give no certainty.
    """
    scores = scores - scores.mean(1, keepdim=True)
    spread = float(scores.square().mean().sqrt())
    if not spread:
        return 1.0
    target = (1 - 0.5 / (len(labels) + 2)) * scores[torch.arange(len(labels)), labels].mean()
    low, high = -LOG_RANGE - math.log(spread), LOG_RANGE - math.log(spread)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        expected = torch.linalg.vecdot((scores * math.exp(middle)).softmax(1), scores).mean()
        low, high = (middle, high) if expected < target else (low, middle)
    return math.exp(-(low + high) / 2)


def _thin(tops: np.ndarray) -> list[float]:
    """Evenly spaced order statistics, of which each still has its k / (n + 1)."""
    count = min(len(tops), KEPT_SCORES)
    return np.sort(tops)[np.arange(1, count + 1) * (len(tops) + 1) // (count + 1) - 1].tolist()
