"""The test after a stage. It goes block by block: all scores together might not fit in memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from cambium.data.images import ImageSet
from cambium.experiments.scenario import Scenario
from cambium.methods.base import Scores
from cambium.metrics import Answers, Evaluation, Percent, percent
from cambium.model.calibration import Calibration
from cambium.model.model import Model

WITHOUT_TASK = "task withheld"


@dataclass(frozen=True)
class Examination:
    evaluation: Evaluation
    other_heads: dict[str, Percent]
    predicted: np.ndarray
    confidences: np.ndarray
    """Empty without a calibration."""


def examine(
    model: Model, scenario: Scenario, stage: int, calibration: Calibration | None = None
) -> Examination:
    """On the test images of all stages so far."""
    rows, answers, confidences = scenario.tested(0, stage), [], [np.zeros(0)]
    others: dict[str, list[np.ndarray]] = defaultdict(list)
    for block, heads in _scores(model, scenario, rows):
        (_, main), *further = heads.items()
        answers.append(scenario.answers(main, block, stage))
        stages, labels = scenario.test_stages[block], scenario.test.labels[block]
        allowed = {name: scenario.allowed(scores, stages, stage) for name, scores in further}
        if scenario.kind == "task":
            allowed[WITHOUT_TASK] = replace(scenario, kind="class").allowed(main, stages, stage)
        for name, scores in allowed.items():
            others[name].append(scores.numpy().argmax(1) == labels)
        if calibration:
            shares = calibration.probabilities(scenario.allowed(main, stages, stage))
            confidences.append(shares.amax(1).numpy())
    joined = Answers.joined(answers)
    return Examination(
        scenario.summary(joined, rows, stage, main.shape[1]),
        {name: percent(np.concatenate(right)) for name, right in others.items()},
        joined.predicted,
        np.concatenate(confidences),
    )


def _scores(
    model: Model, scenario: Scenario, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, Scores]]:
    if not (len(rows) and model.classes):
        yield rows, {"head": torch.empty(len(rows), 0)}
        return
    test = scenario.test.subset(rows).with_view(model.engine.view)
    by_class = np.argsort(test.labels, kind="stable")
    sorted_test = ImageSet.unlabelled(test.subset(by_class).sources).with_view(test.view)
    pooled, places = model.method.pooled_scores(sorted_test), np.argsort(by_class)
    for block, heads in model.scorer.scores_in_blocks(test):
        heads |= {name: scores[places[block]] for name, scores in pooled.items()}
        yield rows[block], {name: scenario.arranged(s, model) for name, s in heads.items()}
