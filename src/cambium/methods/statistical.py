"""What the methods share whose whole state is sums over a frozen backbone's features."""

import copy
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.errors import UnsuitableError
from cambium.methods.base import Method, Offer
from cambium.parts.statistics import ClassStatistics


class StatisticalMethod(Method):
    """Sums can be added and subtracted, so its models merge, forget and cross-validate exactly."""

    offers = frozenset[Offer]({"order-independence", "merging", "exact-removal"})
    pooled: ClassVar[bool] = True
    """Whether it needs the covariance."""
    kept_as: ClassVar[torch.dtype] = torch.float32
    """Features are rounded to this, both for the sums and for the model's ledger."""

    def __init__(self, settings: Any, engine: Engine, width: int | None = None) -> None:
        super().__init__(settings, engine)
        self.statistics = ClassStatistics(width or engine.backbone.width, self.pooled)
        self._derived: tuple[int, dict[str, Tensor]] = (-1, {})

    def grow(self, layout: Layout) -> None:
        self.statistics.grow(layout.total)

    def encode(self, images: ImageSet) -> Tensor:
        return super().encode(images).to(self.kept_as)

    def learn(self, stage: Stage) -> None:
        self.statistics.add(self.encode(stage.images), stage.images.labels)

    @abstractmethod
    def derive(self) -> dict[str, Tensor]:
        """What `forward` needs, from the statistics. It is never saved."""

    @property
    def derived(self) -> dict[str, Tensor]:
        """The result of `derive`, in float32 on the device."""
        if self._derived[0] != self.statistics.revision:
            found = {
                name: t.to(self.engine.device, torch.float32) for name, t in self.derive().items()
            }
            self._derived = (self.statistics.revision, found)
        return self._derived[1]

    def inherited(self) -> Tensor:
        """True for each class that it knows by other means than its statistics."""
        return torch.zeros(len(self.statistics.counts), dtype=torch.bool)

    def select(self, classes: Tensor) -> None:
        """Keeps these classes, in this order."""
        self.statistics.select(classes)

    def absorb(self, other: Self, classes: Tensor) -> None:
        """`classes` gives the label here of each of the other's classes."""
        self.statistics.absorb(other.statistics, classes)

    def among(self, classes: Tensor | None = None) -> Self:
        """A copy that knows only these classes, or all."""
        # `select` replaces the sums, so they need no copy of their own.
        shared = {id(kept): kept for kept in (self._derived, self.statistics.sums)}
        twin = copy.deepcopy(self, shared)
        twin.select(torch.arange(len(self.statistics.counts)) if classes is None else classes)
        return twin

    @torch.no_grad()
    def score(self, features: Tensor) -> Tensor:
        """The prediction's scores for features as `encode` gives them, on the CPU."""
        scores = self({"features": features.to(self.engine.device, torch.float32)})
        return next(iter(scores.values())).cpu()


def statistical(method: Method, action: str) -> StatisticalMethod:
    """The method itself, if it can do what only sums allow."""
    if not isinstance(method, StatisticalMethod):
        raise UnsuitableError(
            f"{method.name} cannot {action}: what it has learnt is trained into its weights. "
            "The default method can."
        )
    return method
