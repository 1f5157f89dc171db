"""From a method's scores to probabilities, and to the answer "unknown"."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveFloat

from cambium import defaults
from cambium.errors import CambiumError

if TYPE_CHECKING:  # a calibration is part of a record, and reading one needs no torch
    from torch import Tensor

KEPT_SCORES = 999
BISECTIONS, LOG_RANGE = 18, 10
FEWEST_PHOTOS = 10  # that a calibration is fitted to, or says "unknown" by
ENOUGH_FOR_UNKNOWN = round(1 / defaults.FALSE_REJECTIONS) - 1  # for the default rate
# As shares of the median best score of known photos:
FAMILIAR_FROM, FAMILIARITY_WIDTH = 0.5, 0.12

Basis = Literal["none", "cross-validation", "holdout", "carried over"]


class Calibration(BaseModel):
    """A temperature for the confidences, and the scores that the unknown threshold is one of."""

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
    def pooled(cls, parts: Sequence[Calibration], basis: Basis = "carried over") -> Self:
        """Return one calibration for all the photos that the parts were fitted to."""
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
        """Return each class's probability. What a row lacks of 1 is that of no class at all."""
        shares = (scores / self.temperature).softmax(1)
        return shares * self.familiarity(scores.amax(1, keepdim=True))

    def familiarity(self, best_scores: Tensor) -> Tensor:
        """Return 1 for best scores such as known photos have, and down to 0 below them.

        A softmax only compares classes, so it can be sure about a photo that is like none. The
        factor is a Gaussian tail that begins at half the known photos' median, or at their 5%
        quantile if that is lower.
        """
        median = float(np.median(self.tops)) if self.tops else 0.0
        if not median:
            return best_scores.new_ones(best_scores.shape)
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
        """Return the best score below which this share of new photos of known classes falls.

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


def _temperature(scores: Tensor, labels: np.ndarray) -> float:
    """Minimise the cross-entropy, which is convex in 1 / T, by bisection on its slope.

    The targets are smoothed by half a photo, so a few photos without an error give no certainty.
    """
    scores = scores - scores.mean(1, keepdim=True)
    spread = float(scores.square().mean().sqrt())
    if not spread:
        return 1.0
    target = (1 - 0.5 / (len(labels) + 2)) * scores[np.arange(len(labels)), labels].mean()
    low, high = -LOG_RANGE - math.log(spread), LOG_RANGE - math.log(spread)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        expected = ((scores * math.exp(middle)).softmax(1) * scores).sum(1).mean()
        low, high = (middle, high) if expected < target else (low, middle)
    return math.exp(-(low + high) / 2)


def _thin(tops: np.ndarray) -> list[float]:
    """Evenly spaced order statistics, of which each still has its k / (n + 1)."""
    count = min(len(tops), KEPT_SCORES)
    return np.sort(tops)[np.arange(1, count + 1) * (len(tops) + 1) // (count + 1) - 1].tolist()
