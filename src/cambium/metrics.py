"""The metrics of docs/metrics.md, in percent. None stands for undefined."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

SUPERVISED_SECONDS = (300, 3600)
REINFORCEMENT_SECONDS = (1.5 * 3600, 12 * 3600)

Percent = float | None
Matrix = Sequence[Sequence[Percent]]
"""Row t holds the accuracy on each of the stages 0..t, after learning stage t."""


@dataclass(frozen=True)
class Accuracies:
    """The accuracies on the test images of all classes seen so far, after one stage."""

    top1: Percent
    top5: Percent
    per_class_mean: Percent
    old: Percent
    new: Percent
    inter_task_confusion: Percent
    task_accuracy: Percent
    by_stage: list[Percent]
    per_class: list[Percent]
    stage_confusion: np.ndarray
    """Counts: the stage of the true class by the stage of the predicted one."""


def stage_of_classes(totals: Sequence[int]) -> np.ndarray:
    """Return each class's stage. `totals` has the number of classes after each stage."""
    return np.searchsorted(totals, np.arange(totals[-1]), side="right")


class Answers(NamedTuple):
    """All that the metrics need of each image's scores."""

    predicted: np.ndarray
    in_top_5: np.ndarray
    right_in_stage: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, labels: np.ndarray, totals: Sequence[int]) -> Self:
        """Reduce scores (images, classes) to answers. Equal scores rank by label, as in argmax."""
        predicted = scores.argmax(1)
        true_score = scores[np.arange(len(labels)), labels]
        in_top_5 = (true_score > -np.inf) & (np.count_nonzero(scores > true_score[:, None], 1) < 5)
        near = np.flatnonzero(in_top_5 & (predicted != labels))  # where a tie may decide
        earlier = np.arange(scores.shape[1]) < labels[near, None]
        ahead = np.where(
            earlier, scores[near] >= true_score[near, None], scores[near] > true_score[near, None]
        )
        in_top_5[near] = ahead.sum(1) < 5
        edges = np.array([0, *totals, scores.shape[1]])
        stage = np.searchsorted(totals, labels, side="right")
        first, last = edges[stage, None], edges[stage + 1, None] - 1
        columns = np.minimum(first + np.arange((last - first).max(initial=0) + 1), last)
        in_stage = first[:, 0] + np.take_along_axis(scores, columns, 1).argmax(1)
        return cls(predicted, in_top_5, in_stage == labels)

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> Self:
        """Concatenate the answers of several batches."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def accuracies(
    answers: Answers,
    labels: np.ndarray,
    classes: int,
    totals: Sequence[int],
    domains: np.ndarray | None = None,
) -> Accuracies:
    """Return the accuracies of a test. An image's stage is its class's, unless `domains` has it."""
    stages = len(totals)
    predicted, in_top_5, right_in_stage = answers
    right = predicted == labels
    if domains is None:
        stage_of = np.searchsorted(totals, np.arange(classes), side="right")
        true_stage, predicted_stage = stage_of[labels], stage_of[predicted]
        strayed = percent(true_stage != predicted_stage)
        # Across blurred boundaries, a class of a later stage can be predicted already.
        pairs = np.bincount(
            true_stage * (stages + 1) + predicted_stage, minlength=stages**2 + stages
        )
        confusion = pairs.reshape(stages, -1)[:, :stages]
    else:
        true_stage = domains
        right_in_stage = right
        strayed = None
        confusion = np.zeros((0, 0), int)
    per_class = _grouped(right, labels, classes)
    return Accuracies(
        top1=percent(right),
        top5=percent(in_top_5),
        per_class_mean=mean(per_class),
        old=percent(right[true_stage < stages - 1]),
        new=percent(right[true_stage == stages - 1]),
        inter_task_confusion=strayed,
        task_accuracy=percent(right_in_stage),
        by_stage=_grouped(right, true_stage, stages),
        per_class=per_class,
        stage_confusion=confusion,
    )


def forgetting(matrix: Matrix, including_last: bool = False) -> Percent:
    """Return the mean fall of each earlier stage from its best accuracy before the last stage.

    PILOT's best includes the last stage, so its figure is never negative.
    """
    end = None if including_last else -1
    return mean(max(history[:end]) - history[-1] for history in _histories(matrix))


def backward_transfer(matrix: Matrix) -> Percent:
    """Return the mean change of each earlier stage since it was learnt."""
    return mean(history[-1] - history[0] for history in _histories(matrix))


def difference(first: Percent, second: Percent) -> Percent:
    """Subtract, where both values are defined."""
    return None if first is None or second is None else first - second


def challenge_score(
    online: float, final: float, seconds: float, span: tuple[float, float]
) -> float:
    """Return the CL score of the CVPR 2021 challenge, from performances in 0..1 and CPU time.

    A run earns all of its last 0.3 at the start of `span`, and nothing at its end.
    """
    quick, slow = span
    return 0.3 * online + 0.4 * final + 0.3 * min(1, max(0, (slow - seconds) / (slow - quick)))


def mean(values: Iterable[Percent]) -> Percent:
    """Return the mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None


def _histories(matrix: Matrix) -> list[list[float]]:
    """Return the accuracies over time of each stage but the last, if it has test images."""
    columns = ([row[stage] for row in matrix[stage:]] for stage in range(len(matrix) - 1))
    return [known for column in columns if (known := [a for a in column if a is not None])]


def percent(hits: np.ndarray) -> Percent:
    """Return the percentage of true values."""
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def _grouped(hits: np.ndarray, groups: np.ndarray, count: int) -> list[Percent]:
    sizes = np.bincount(groups, minlength=count).tolist()
    hit_counts = np.bincount(groups[hits], minlength=count).tolist()
    return [100 * hit / size if size else None for hit, size in zip(hit_counts, sizes, strict=True)]


def calibration_error(confidences: np.ndarray, right: np.ndarray, bins: int = 15) -> Percent:
    """Return Σ_b (n_b / n) |accuracy_b - confidence_b| over equal bins (Guo et al., 2017)."""
    if not len(right):
        return None
    owners = np.clip(np.ceil(confidences * bins).astype(int) - 1, 0, bins - 1)
    return 100 * float(np.abs(np.bincount(owners, right - confidences)).sum()) / len(right)
