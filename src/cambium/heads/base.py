"""What every head implements, and the further abilities that it shows by having their methods."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from cambium.settings import Settings as BaseSettings


class Head(nn.Module, ABC):
    """A classifier that is built from features and labels.

    Its `state_dict` is all that is saved. A head that also has the methods of `Mergeable`,
    `Removable` or `CrossValidatable` gives its models those abilities. `StatisticsHead` has all.

    Args:
        width: The length of a feature.
        settings: The method's settings, which include the head's own `Settings`.

    Example:
        ```python
        class Sums(cambium.Head):
            def grow(self, classes):
                old = getattr(self, "sums", torch.zeros(0, self.width))
                self.register_buffer("sums", F.pad(old, (0, 0, 0, classes - len(old))))

            def add(self, features, labels):
                self.sums.index_add_(0, torch.tensor(labels), features)

            def forward(self, features):
                return features @ F.normalize(self.sums).T
        ```
    """

    class Settings(BaseSettings):
        """The head's hyperparameters."""

    learns_from_streams: ClassVar[bool] = False
    """Whether `add` is cheap and ignores how the data is cut, so that it can take any batch."""
    feature_dtype: ClassVar[torch.dtype] = torch.float32
    """Features are rounded to this before they are added, and stored so in a model's ledger."""

    _placement: Tensor

    def __init__(self, width: int, settings: BaseSettings) -> None:
        super().__init__()
        self.width = width
        self.settings = settings
        self.register_buffer("_placement", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """The device of the features that `forward` is given."""
        return self._placement.device

    @abstractmethod
    def grow(self, classes: int) -> None:
        """Make room for this many classes in all. Loading calls it again for each stage."""

    @abstractmethod
    def add(self, features: Tensor, labels: np.ndarray) -> None:
        """Learn features, (images, width) on the CPU, under their labels."""

    @abstractmethod
    def forward(self, features: Tensor) -> Tensor:
        """Return the scores (images, classes) of float32 features on the head's device."""

    @torch.no_grad()
    def score(self, features: Tensor) -> Tensor:
        """Return the scores, on the CPU, of features of any type on any device."""
        return self(features.to(self.device, torch.float32)).cpu()

    def imported_classes(self) -> list[int]:
        """Return the labels of the classes that it knows by other means than added features."""
        return []


@runtime_checkable
class Mergeable(Protocol):
    """A head that can take in what another has learnt, so that its models can be merged."""

    def merge(self, other: Self, labels: Tensor) -> None:
        """Add all that `other` has learnt. `labels` gives each of its classes its label here."""


@runtime_checkable
class Removable(Protocol):
    """A head that can forget exactly, so that its models can remove and relabel photos."""

    def remove(self, features: Tensor, labels: np.ndarray) -> None:
        """Undo `add` for these features."""

    def keep_classes(self, labels: Tensor) -> None:
        """Drop all other classes, and number these in this order."""


@runtime_checkable
class CrossValidatable(Removable, Protocol):
    """A head that is cheap to copy and to rebuild, so that its models can score their ledger."""

    def subset(self, labels: Tensor | None = None) -> Self:
        """Return a copy that knows only these classes, or all."""

    def class_means(self, labels: list[int]) -> Tensor:
        """Return the mean feature of each of these classes."""

    def score(self, features: Tensor) -> Tensor:
        """Return the scores of features, as `Head.score` does."""
