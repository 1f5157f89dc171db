"""From a method's scores to probabilities, and to the answer "unknown"."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveFloat
from torch import Tensor

from cambium.errors import CambiumError
from cambium.methods.base import Method
from cambium.methods.statistical import StatisticalMethod
from cambium.model import folds
from cambium.model.ledger import Ledger

KEPT_SCORES = 999
BISECTIONS, LOG_RANGE = 18, 10

Basis = Literal["none", "cross-validation", "holdout", "carried over"]


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True)

    basis: Basis = "none"
    temperature: PositiveFloat = 1.0
    """Divides the scores before the softmax."""
    tops: list[FiniteFloat] = []
    """Ascending: the best scores of held-out photos of known classes, or their quantiles."""

    @classmethod
    def fit(cls, basis: Basis, scores: Tensor, labels: np.ndarray, tops: Tensor) -> Self:
        return cls(basis=basis, temperature=_temperature(scores, labels), tops=_thin(tops.numpy()))

    @classmethod
    def pooled(cls, parts: Sequence["Calibration"]) -> Self:
        """For a model whose photos are not at hand: what its parts measured on theirs."""
        measured = [part for part in parts if part.tops]
        if not measured:
            return cls()
        logs, sizes = zip(*((math.log(p.temperature), len(p.tops)) for p in measured), strict=True)
        return cls(
            basis="carried over",
            temperature=math.exp(np.average(logs, weights=sizes)),
            tops=_thin(np.concatenate([part.tops for part in measured])),
        )

    def probabilities(self, scores: Tensor) -> Tensor:
        return (scores / self.temperature).softmax(1)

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


def after_change(method: Method, ledger: Ledger, before: Calibration) -> Calibration:
    """Cross-validated if the ledger holds most photos. It does not depend on their order."""
    if not isinstance(method, StatisticalMethod) or method.inherited().any():
        return Calibration()
    counts = method.statistics.counts
    if 2 * len(ledger) <= counts.sum():
        return Calibration.pooled([before] if len(counts) else [])
    lowest = np.full(len(counts), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, ledger.labels, ledger.ranks)
    order = np.argsort(lowest)
    classes = folds.sample(ledger, order[folds.testable(ledger, len(counts))[order]].tolist())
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
