"""A benchmark's stages: what each one teaches, and what it is tested on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium import metrics
from cambium.data.images import ImageSet
from cambium.engine import randomness
from cambium.model.model import Model


@dataclass(frozen=True)
class Scenario:
    kind: str
    classes: list[str]
    """In the order in which they arrive. All image sets are numbered by it."""
    totals: list[int]
    """The number of classes after each stage."""
    train: Callable[[int], ImageSet]
    train_images: int
    test: ImageSet
    test_stages: np.ndarray
    """The stage that each test image belongs to."""
    domains: list[str] | None = None
    """Each stage's, in the domain scenario."""

    def description(self) -> dict[str, Any]:
        sizes = np.diff([0, *self.totals]).tolist()
        found = {"scenario": self.kind, "class_order": self.classes, "stage_sizes": sizes}
        return found | ({"domains": self.domains} if self.domains else {})

    def tested(self, first: int, last: int) -> np.ndarray:
        """The positions of the test images of these stages, the last included."""
        return np.flatnonzero((self.test_stages >= first) & (self.test_stages <= last))

    def width(self, stage: int, scored: int) -> int:
        """The number of classes that compete, for a model that scores so many."""
        return len(self.classes) if self.domains else max(scored, self.totals[stage])

    def allowed(self, scores: Tensor, stages: np.ndarray, stage: int) -> Tensor:
        """Scores of images from these stages, with -inf for each class that is ruled out."""
        if missing := self.width(stage, scores.shape[1]) - scores.shape[1]:
            scores = F.pad(scores, (0, missing), value=-np.inf)
        if self.kind != "task":
            return scores
        others = stages[:, None] != metrics.stage_of_classes(self.totals)[: scores.shape[1]]
        return scores.masked_fill(torch.from_numpy(others), -np.inf)

    def answers(self, scores: Tensor, rows: np.ndarray, stage: int) -> metrics.Answers:
        """`rows` are the positions of test images."""
        allowed = self.allowed(scores, self.test_stages[rows], stage).numpy()
        return metrics.Answers.of(allowed, self.test.labels[rows], self.totals[: stage + 1])

    def summary(
        self, answers: metrics.Answers, rows: np.ndarray, stage: int, scored: int
    ) -> metrics.Evaluation:
        domains, totals = self.test_stages[rows] if self.domains else None, self.totals[: stage + 1]
        classes = self.width(stage, scored)
        return metrics.evaluate(answers, self.test.labels[rows], classes, totals, domains)

    def evaluate(self, scores: Tensor, rows: np.ndarray, stage: int) -> metrics.Evaluation:
        return self.summary(self.answers(scores, rows, stage), rows, stage, scores.shape[1])

    def arranged(self, scores: Tensor, model: Model) -> Tensor:
        """The model's columns in the order of `classes`. In a stream they come in another."""
        if model.classes == self.classes[: len(model.classes)]:
            return scores
        labels = model.labels_of(self.classes)
        labels = labels[: np.flatnonzero(labels >= 0).max(initial=-1) + 1]
        return scores[:, labels].masked_fill_(torch.from_numpy(labels < 0), -np.inf)

    def blurred(self, share: float, seed: int) -> Self:
        """Each image's moment in the stream moves by up to half that share of a stage."""
        last, unblurred = len(self.totals) - 1, lru_cache(3)(self.train)

        def of_stage(index: int) -> ImageSet:
            near = range(max(0, index - 1), min(last, index + 1) + 1)
            parts, times = list(map(unblurred, near)), []
            for stage, images in zip(near, parts, strict=True):
                own, moved = randomness.generator(seed, "blur", stage).random((2, len(images)))
                times.append(stage + own + share * (moved - 0.5))
            moments = np.concatenate(times)
            rows = np.flatnonzero(np.floor(moments).clip(0, last) == index)
            return sum(parts[1:], parts[0]).subset(rows[moments[rows].argsort()])

        return replace(self, train=of_stage)
