"""The scores of forgetting: what a stream loses against its full shuffle, by block size."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from cambium.experiments.ultrametric.files import StoredRun
from cambium.experiments.ultrametric.options import Score

log = logging.getLogger(__name__)

CONVERGED, CONVERGED_ON_MNIST = 99.5, 98.5
LEAST_FITTED_SIZES = 4


class Estimate(NamedTuple):
    """A mean over repeats, with its uncertainty."""

    mean: np.ndarray
    margin: np.ndarray
    """Half the 95% confidence interval of that mean; 0 for a single repeat."""


def estimate(values: Sequence[np.ndarray] | Sequence[float]) -> Estimate:
    """Return the mean over repeats, and its margin by Student's t."""
    repeats = np.array(values)
    count = len(values)
    if count < 2:
        return Estimate(repeats[0], np.zeros_like(repeats[0]))
    from scipy.special import stdtrit

    return Estimate(
        repeats.mean(0), stdtrit(count - 1, 0.975) * repeats.std(0, ddof=1) / count**0.5
    )


def gap_history(run: StoredRun, block: int) -> np.ndarray:
    """Return g(k) for k = 1..K: the mean gap to the full shuffle during each stride."""
    gap = run.accuracy[1] - run.accuracy[block]
    return (gap[:-1] + gap[1:]) / 2


def explored_at(run: StoredRun) -> int | None:
    """Return k_e, the first evaluation by which every label has come."""
    firsts = np.unique(run.labels[: int(run.times[-1])], return_index=True)[1]
    return int(np.searchsorted(run.times, firsts.max() + 1)) if len(firsts) == run.leaves else None


def scores_of(run: StoredRun, block: int, explored: int | None) -> dict[str, float]:
    """Return the scores that are defined for this repeat and block size."""
    gaps = gap_history(run, block)
    stride = run.times[1]
    enough = CONVERGED_ON_MNIST if run.parameters.get("Dataset") == "MNIST" else CONVERGED
    above = np.minimum(run.accuracy[0], run.accuracy[1]) > enough
    converged = int(above.argmax())  # 0 if it never did
    scores = {"gap": gaps.mean(), "total": stride * gaps.sum()}
    if converged:
        scores["mean"] = gaps.sum() / converged
    if explored is not None:
        scores["aligned-total"] = stride * gaps[explored:].sum()
        if converged > explored:
            scores["aligned-mean"] = gaps[explored:].sum() / (converged - explored)
    return scores


@dataclass(frozen=True)
class ScoreEstimate:
    """One score of one block size, over the repeats."""

    mean: float
    """The mean, clipped at 0."""
    margin: float
    repeats: int


@dataclass(frozen=True)
class Profile:
    """The scores of one stream, over its repeats."""

    runs: list[StoredRun]
    explored: list[int | None]
    scores: dict[str, dict[int, ScoreEstimate]]
    """By score and block size; 0 is the original."""

    @property
    def stream(self) -> str:
        return self.runs[0].stream

    @property
    def blocks(self) -> list[int]:
        return sorted({block for run in self.runs for block in run.accuracy})

    def inverse_steepness(self, score: Score) -> float | None:
        """Return B₀ ln 10 / κ, from a fit of H / (1 + exp(-κ (log₁₀ B - log₁₀ B₀)))."""
        points = {math.log10(block): v.mean for block, v in self.scores[score].items() if block}
        if len(points) < LEAST_FITTED_SIZES or not (top := max(points.values())):
            return None
        from scipy.optimize import least_squares
        from scipy.special import expit

        x, y = np.array(list(points.items())).T
        fit = least_squares(
            lambda p: p[0] * expit(p[1] * (x - p[2])) - y / top,
            [1, 2, x[np.argmax(y > top / 2)]],
            bounds=([0, 0.01, -1], [10, 100, x.max() + 1]),
        )
        return float(10 ** fit.x[2] * math.log(10) / fit.x[1]) if fit.success else None


def profiles(records: Iterable[StoredRun]) -> dict[str, list[Profile]]:
    """Return each family's profiles, with the ultrametric streams first."""
    groups: dict[str, dict[str, list[StoredRun]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(records, key=lambda run: (run.kind != "ultrametric", run.stream)):
        groups[run.family][run.stream].append(run)
    return {family: list(map(_profile, streams.values())) for family, streams in groups.items()}


def _profile(runs: list[StoredRun]) -> Profile:
    pairs = [(run, explored_at(run)) for run in runs]
    complete = [pair for pair in pairs if pair[1] is not None]
    if lacking := len(pairs) - len(complete):
        fate = "are left out" if complete else "have no aligned scores"
        log.warning(
            "%s: %d of the repeats never visit every label, and %s.", runs[0].stream, lacking, fate
        )
    pairs = complete or pairs
    values: dict[str, dict[int, list[float]]] = {
        name: defaultdict(list) for name in get_args(Score)
    }
    for run, explored in pairs:
        for block in run.accuracy if 1 in run.accuracy else ():
            for name, value in scores_of(run, block, explored).items():
                values[name][block].append(value)

    def summarised(each: list[float]) -> ScoreEstimate:
        mean, margin = estimate(each)
        return ScoreEstimate(max(0.0, float(mean)), float(margin), len(each))

    scores = {
        name: {b: summarised(by_block[b]) for b in sorted(by_block)}
        for name, by_block in values.items()
    }
    return Profile([run for run, _ in pairs], [explored for _, explored in pairs], scores)
