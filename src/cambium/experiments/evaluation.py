"""Testing a model on a scenario: before a stage, after it, and at the end of a run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium import metrics
from cambium.data.images import ImageSet
from cambium.data.stage import Layout
from cambium.experiments.scenarios import Scenario
from cambium.methods.base.method import Method, NamedScores, Scores
from cambium.metrics import Accuracies, Answers, Percent
from cambium.model.calibration import Calibration
from cambium.model.model import Model

WITHOUT_TASK = "task withheld"
CONFUSIONS = 100  # the most frequent ones are recorded


@runtime_checkable
class HasOutputs(Protocol):
    """A method whose head can be read before a stage, or in the middle of one."""

    @property
    def output_count(self) -> int:
        """The number of classes that `outputs` scores, planned ones included."""

    def outputs(self, images: ImageSet) -> Tensor:
        """Return the scores of the head in training as it is now, on the CPU."""


@runtime_checkable
class HasPooledScores(Protocol):
    """A method whose paper lets test images share evidence. It is reported as an extra."""

    def pooled_scores(self, images: ImageSet) -> Scores:
        """Return named scores for all test images together, which are sorted by class."""


@runtime_checkable
class HasPrompts(Protocol):
    """A method that chooses prompts for each image. Their usage is reported."""

    def prompt_weights(self, images: ImageSet) -> Tensor:
        """Return how much each image uses each prompt: (images, prompts), on the CPU."""


@dataclass(frozen=True)
class StageEvaluation:
    """The outcome of the test after a stage."""

    evaluation: Accuracies
    other_heads: dict[str, Percent]
    predicted: np.ndarray
    confidences: np.ndarray
    """Empty without a calibration."""


def evaluate_stage(
    model: Model, scenario: Scenario, stage: int, calibration: Calibration | None = None
) -> StageEvaluation:
    """Test the model on the test images of all stages so far."""
    rows = scenario.test_rows(0, stage)
    answers = []
    confidences = [np.zeros(0)]
    other_hits: dict[str, list[np.ndarray]] = defaultdict(list)
    for block, scores in _scores_in_blocks(model, scenario, rows):
        main = scores.prediction
        answers.append(scenario.answers(main, block, stage))
        stages = scenario.test_stages[block]
        others = {name: scenario.mask_scores(s, stages, stage) for name, s in scores.others.items()}
        if scenario.kind == "task":
            others[WITHOUT_TASK] = replace(scenario, kind="class").mask_scores(main, stages, stage)
        for name, masked in others.items():
            other_hits[name].append(masked.numpy().argmax(1) == scenario.test.labels[block])
        if calibration:
            shares = calibration.probabilities(scenario.mask_scores(main, stages, stage))
            confidences.append(shares.amax(1).numpy())
    joined = Answers.joined(answers)
    return StageEvaluation(
        scenario.summary(joined, rows, stage, main.shape[1]),
        {name: metrics.percent(np.concatenate(hits)) for name, hits in other_hits.items()},
        joined.predicted,
        np.concatenate(confidences),
    )


def _scores_in_blocks(
    model: Model, scenario: Scenario, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, NamedScores]]:
    """Yield blocks of the rows with their scores, since all together might not fit in memory."""
    if not (len(rows) and model.classes):
        yield rows, NamedScores(head=torch.empty(len(rows), 0))
        return
    test = scenario.test.subset(rows).with_view(model.engine.view)
    pooled: Scores = {}
    if isinstance(model.method, HasPooledScores):
        by_class = np.argsort(test.labels, kind="stable")
        sorted_test = ImageSet.unlabelled(test.subset(by_class).sources).with_view(test.view)
        pooled = model.method.pooled_scores(sorted_test)
        pooled = {name: scores[np.argsort(by_class)] for name, scores in pooled.items()}
    for block, named in model.scorer.scores_in_blocks(test):
        named.update({name: scores[block] for name, scores in pooled.items()})
        ordered = {name: scenario.in_class_order(s, model) for name, s in named.items()}
        yield rows[block], NamedScores(ordered)


def output_count(method: Method) -> int:
    """Return the number of classes that `head_outputs` would score, or 0 if it cannot be read."""
    return method.output_count if isinstance(method, HasOutputs) else 0


def head_outputs(method: Method, images: ImageSet) -> Tensor:
    """Return the scores of the head in training, for a method whose `output_count` is not 0."""
    assert isinstance(method, HasOutputs)
    return method.outputs(images.with_view(method.engine.view))


class ForwardTransfer:
    """Measures the accuracy on a stage before it is learnt, less that of the untrained net."""

    def __init__(self, model: Model, scenario: Scenario) -> None:
        self.model = model
        self.scenario = scenario

    def before_stage(self, index: int) -> Percent:
        """Return the forward transfer to a stage, or None if the model cannot score its classes."""
        scenario, model = self.scenario, self.model
        rows = scenario.test_rows(index, index)
        total = scenario.totals[index]
        if not index or not len(rows) or model.classes != scenario.classes[: len(model.classes)]:
            return None
        images = scenario.test.subset(rows)
        if total <= len(model.classes):
            scores = model.scores(images).prediction
        elif total <= output_count(model.method):
            scores = head_outputs(model.method, images)
        else:
            return None
        untrained: Percent = 100 / total  # where nothing exists before learning
        if output_count(model.method) and output_count(self._untrained) >= total:
            first_scores = head_outputs(self._untrained, images)[:, :total]
            untrained = scenario.evaluate(first_scores, rows, index).top1
        return metrics.difference(scenario.evaluate(scores[:, :total], rows, index).top1, untrained)

    @cached_property
    def _untrained(self) -> Method:
        """The method as it was before its first update: its first weights follow from the seed."""
        twin = self.model.empty_copy()
        twin.grow(Layout(0, 0, self.scenario.totals[0], twin.plan))
        return twin.method


def confusions(scenario: Scenario, predicted: np.ndarray) -> list[tuple[str, str, int]]:
    """Return the most frequent mistakes, each as the true class, the predicted one and a count."""
    names = scenario.classes
    pairs = zip(scenario.test.labels.tolist(), predicted.tolist(), strict=True)
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
    return [(names[a], names[b], count) for (a, b), count in wrong.most_common(CONFUSIONS)]


def prompt_usage(model: Model, scenario: Scenario) -> list[list[float]] | None:
    """Return each prompt's percentage of the use by each stage's test images, if it has prompts."""
    if not isinstance(model.method, HasPrompts):
        return None
    test = ImageSet.unlabelled(scenario.test.sources).with_view(model.engine.view)
    weights = model.method.prompt_weights(test)
    sums = torch.zeros(len(scenario.totals), weights.shape[1])
    sums.index_add_(0, torch.tensor(scenario.test_stages), weights)
    return (100 * F.normalize(sums, p=1)).tolist()
