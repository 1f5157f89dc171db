"""The exemplar memory: its budget, herding, and the nearest mean (Rebuffi et al., 2017)."""

from collections.abc import Callable
from typing import Any, Literal, Self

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

Selector = Literal["herding", "nearest", "random"]
Encode = Callable[[ImageSet], Tensor]


class Budget(Settings):
    """The settings of an exemplar memory: how many images it keeps, and which.

    Example:
        ```python
        class Settings(Budget, cambium.Training, cambium.Method.Settings):
            pass
        ```
    """

    memory_size: PositiveInt | None = 2000
    """Exemplars in all, shared equally among the classes seen."""
    memory_per_class: PositiveInt | None = None
    """A fixed number of exemplars for each class, instead of `memory_size`."""
    selector: Selector = "herding"
    """`herding` keeps the exemplars' mean near the class's; `nearest` takes those closest to it."""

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
        """Return the number of exemplars for each of so many classes."""
        quota = self.memory_per_class or (self.memory_size or 0) // classes
        if not quota:
            raise UnsuitableError(
                f"A memory of {self.memory_size} leaves no exemplar for each of {classes} classes."
            )
        return quota


def herd(features: Tensor, count: int) -> list[int]:
    """Pick rows one by one, each time bringing the mean of the picks closest to that of all.

    Args:
        features: (N, D), of one class.
        count: The most rows to pick.

    Returns:
        Their positions, the best first.

    Example:
        ```python
        exemplars = images.subset(herd(self.encode(images), 20))
        ```
    """
    unit = F.normalize(features.double(), dim=1)
    mean = unit.mean(0)
    cost = unit.square().sum(1) / 2  # infinite once a row is picked
    picks: list[int] = []
    total = torch.zeros_like(mean)
    for k in range(1, min(count, len(unit)) + 1):
        # ‖kμ - S - v‖² = const + ‖v‖² - 2 v·(kμ - S): one product per pick, and no (N, D) copy.
        pick = int((cost - unit @ (k * mean - total)).argmin())
        picks.append(pick)
        total += unit[pick]
        cost[pick] = torch.inf
    return picks


def nearest_to_mean(features: Tensor, count: int) -> list[int]:
    """Return the rows nearest to their mean, the nearest first (Castro et al., 2018)."""
    return (features - features.mean(0)).norm(dim=1).argsort(stable=True)[:count].tolist()


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each label up to the largest, in order."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])


def class_centres(features: Tensor, labels: np.ndarray, classes: int) -> Tensor:
    """Return the normalised mean of each class's normalised features, (classes, D)."""
    sums = features.new_zeros(classes, features.shape[1])
    return F.normalize(sums.index_add_(0, torch.tensor(labels), F.normalize(features)))


class Exemplars(ImageMemory):
    """A memory of each class's exemplars, ranked so that shrinking it keeps the best.

    A class that comes in several stages, as every class does in several domains, gives each a
    share of its quota by its number of images: the k-th pick of n images ranks at (k - ½) / n.

    Args:
        budget: Its size and its selector. A method's settings may extend `Budget`.

    Example:
        ```python
        def learn(self, stage):
            trainer.fit(loss, self.memory.with_stage(stage).augmented())
            self.memory.update(stage, self.encode)
        ```
    """

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget
        self.tensors["ranks"] = torch.zeros(0)

    def check(self, stage: Stage) -> None:
        """Refuse a budget that would run out, now or by the plan."""
        self.budget.quota(max(stage.total, stage.plan.classes if stage.plan else 0))

    def with_stage(self, stage: Stage) -> ImageSet:
        """Return the stage's images followed by the exemplars."""
        return stage.images + self.images(stage.images.view)

    def select(self, images: ImageSet, count: int, encode: Encode) -> list[np.ndarray]:
        """Return the positions of each label's best images, the best first."""
        groups = rows_by_class(images.labels)
        if self.budget.selector == "random":
            return [rows[torch.randperm(len(rows))[:count].numpy()] for rows in groups]
        choose = herd if self.budget.selector == "herding" else nearest_to_mean
        features = encode(images)
        return [rows[choose(features[rows], count)] if len(rows) else rows for rows in groups]

    def update(self, stage: Stage, encode: Encode) -> None:
        """Choose the stage's exemplars, shrink all classes to their quota, and renew the means."""
        quota = self.budget.quota(stage.total)
        sizes = np.bincount(stage.images.labels)
        picks = self.select(stage.images, quota, encode)
        pool = self.images(stage.images.view) + stage.images.subset(np.concatenate(picks))
        new = [(np.arange(len(rows)) + 0.5) / size for rows, size in zip(picks, sizes, strict=True)]
        ranks = np.concatenate([self.tensors["ranks"].numpy(), *new], dtype=np.float32)
        best = [rows[np.argsort(ranks[rows], kind="stable")] for rows in rows_by_class(pool.labels)]
        kept = np.concatenate([rows[:quota] for rows in best])
        pool = pool.subset(kept)
        self.replace(pool)
        self.tensors["ranks"] = torch.from_numpy(ranks[kept])
        self.tensors["centres"] = class_centres(encode(pool), pool.labels, stage.total)

    def forward(self, features: Tensor) -> Tensor:
        """Return the cosine to the mean of each class's exemplars, (B, classes)."""
        return cosine(features, self.tensors["centres"].to(features))
