"""Exemplars chosen by herding, and classification by their means (Rebuffi et al., 2017)."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.errors import UnsuitableError
from cambium.parts.heads import cosine
from cambium.parts.memory import ImageMemory
from cambium.settings import Settings


class Budget(Settings):
    memory_size: PositiveInt | None = 2000
    """Exemplars in all, shared equally among the classes seen."""
    memory_per_class: PositiveInt | None = None
    """A fixed number of exemplars for each class, instead of `memory_size`."""

    @model_validator(mode="before")
    @classmethod
    def _replace_the_default_budget(cls, values: dict[str, Any]) -> dict[str, Any]:
        unset = {"memory_size": None, "memory_per_class": None}
        return unset | values if any(values.get(name) for name in unset) else values

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.memory_size is None) == (self.memory_per_class is None):
            raise ValueError("give one of memory_size and memory_per_class, and null for the other")
        return self

    def quota(self, classes: int) -> int:
        quota = self.memory_per_class or (self.memory_size or 0) // classes
        if not quota:
            raise UnsuitableError(
                f"A memory of {self.memory_size} leaves no exemplar for each of {classes} classes."
            )
        return quota


def herd(features: Tensor, count: int) -> list[int]:
    """Picks rows one by one, each time bringing the mean of the picks closest to that of all."""
    unit = F.normalize(features.double(), dim=1)
    mean, free = unit.mean(0), unit.square().sum(1) / 2
    picks: list[int] = []
    total = torch.zeros_like(mean)
    for k in range(1, min(count, len(unit)) + 1):
        # ‖kμ - S - v‖² = const + ‖v‖² - 2 v·(kμ - S): one product per pick, and no (N, D) copy.
        pick = int((free - unit @ (k * mean - total)).argmin())
        picks.append(pick)
        total += unit[pick]
        free[pick] = torch.inf
    return picks


def class_centres(features: Tensor, labels: np.ndarray, classes: int) -> Tensor:
    """(classes, D): the normalised mean of each class's normalised features."""
    sums = features.new_zeros(classes, features.shape[1])
    return F.normalize(sums.index_add_(0, torch.tensor(labels), F.normalize(features)))


class Exemplars(ImageMemory):
    """Each class's exemplars in the order of their choice, so that shrinking keeps the best."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget

    def with_stage(self, stage: Stage) -> ImageSet:
        return stage.images + self.images(stage.images.view)

    def update(self, stage: Stage, encode: Callable[[ImageSet], Tensor]) -> None:
        """A class that recurs is herded anew from its exemplars and its new images."""
        quota, present = self.budget.quota(stage.total), set(stage.present)
        pool = self.with_stage(stage)
        by_class = np.split(
            np.argsort(pool.labels, kind="stable"), np.bincount(pool.labels).cumsum()
        )
        candidates = [rows if c in present else rows[:quota] for c, rows in enumerate(by_class)]
        pool = pool.subset(np.concatenate(candidates))
        features, kept, start = encode(pool), [], 0
        for label, rows in enumerate(candidates):
            own = features[start : start + len(rows)]
            kept += [start + i for i in (herd(own, quota) if label in present else range(len(own)))]
            start += len(own)
        self.replace(pool.subset(kept))
        self.tensors["centres"] = class_centres(features[kept], pool.labels[kept], stage.total)

    def forward(self, features: Tensor) -> Tensor:
        """Nearest-mean scores."""
        return cosine(features, self.tensors["centres"].to(features))
