"""Class means and a pooled covariance from float64 sums, which no order of arrival can change."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.engine.state import VariableState
from cambium.heads.base import Head
from cambium.nets import onednn
from cambium.settings import Settings

BLOCK_ROWS = 4096  # converted to float64 at a time
NUMPY_ROWS = 2048
MOSTLY_IDENTITY = 0.9  # beyond this shrinkage, dividing by 1 - ρ would magnify rounding


class ClassStatistics(VariableState):
    """Per class n and Σx; with `pooled`, also the scatter Σ(x - μ)(x - μ)ᵀ over all classes.

    A change costs time in proportion to the classes that it touches.
    """

    def __init__(self, width: int, pooled: bool = False) -> None:
        super().__init__(
            counts=torch.zeros(0, dtype=torch.int64),
            sums=torch.zeros(0, width, dtype=torch.float64),
        )
        self.pooled = pooled
        if pooled:
            self.tensors["scatter"] = torch.zeros(width, width, dtype=torch.float64)
            self.tensors["degrees"] = torch.tensor(0)
        self.revision = 0
        """Rises with every change."""

    def restored(self) -> None:
        self.revision += 1

    def grow(self, classes: int) -> None:
        if added := classes - len(self.counts):
            self.tensors["counts"] = F.pad(self.counts, (0, added))
            self.tensors["sums"] = F.pad(self.sums, (0, 0, 0, added))
            self.revision += 1

    def add(self, features: Tensor, labels: np.ndarray, sign: int = 1) -> None:
        """Add features to their classes, or with a sign of -1 take them away again."""
        rows = torch.tensor(labels, dtype=torch.int64)
        with self._changing(rows.unique()):
            self.counts.index_add_(0, rows, torch.ones_like(rows), alpha=sign)
            blocks = len(rows) // BLOCK_ROWS + 1
            for block, of in zip(
                features.tensor_split(blocks), rows.tensor_split(blocks), strict=True
            ):
                x = block.double()
                self.sums.index_add_(0, of, x, alpha=sign)
                if self.pooled:
                    self._add_products(x, sign)

    def absorb(self, other: "ClassStatistics", rows: Tensor) -> None:
        """Add another's classes to those at `rows`."""
        with self._changing(rows.unique()):
            self.counts.index_add_(0, rows, other.counts)
            self.sums.index_add_(0, rows, other.sums)
            if self.pooled:
                self.tensors["scatter"] += other.tensors["scatter"]
                self.tensors["degrees"] += other.tensors["degrees"]
                self._shift(other.counts, other.sums, 1)

    def select(self, rows: Tensor) -> None:
        """Keep only these classes. What the others added to the covariance stays."""
        self.tensors |= {"counts": self.counts[rows], "sums": self.sums[rows]}
        self.revision += 1

    @property
    def counts(self) -> Tensor:
        return self.tensors["counts"]

    @property
    def sums(self) -> Tensor:
        return self.tensors["sums"]

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]

    @property
    def degrees_of_freedom(self) -> int:
        return int(self.tensors["degrees"])

    @property
    def covariance(self) -> Tensor:
        """Within classes, unbiased. Zero where no class has two different features."""
        scatter = self.tensors["scatter"]
        energy = (self.sums.norm(dim=1) ** 2 / self.counts.clamp(min=1)).sum()
        if scatter.trace() <= 1e-10 * energy:  # only the subtraction's rounding is left
            return torch.zeros_like(scatter)
        return scatter / self.degrees_of_freedom

    @contextmanager
    def _changing(self, rows: Tensor) -> Iterator[None]:
        """Turn these classes' part of the scatter into Σxxᵀ, which simply adds, for the block."""
        self._shift(self.counts[rows], self.sums[rows], 1)
        yield
        self.sums[rows[self.counts[rows] == 0]] = 0
        self._shift(self.counts[rows], self.sums[rows], -1)
        if self.pooled and not self.degrees_of_freedom:
            self.tensors["scatter"].zero_()
        self.revision += 1

    def _shift(self, counts: Tensor, sums: Tensor, sign: int) -> None:
        """Add or subtract the means' share of Σxxᵀ = Σ(x - μ)(x - μ)ᵀ + n μμᵀ."""
        if self.pooled:
            roots = counts.clamp(min=1).double().sqrt()
            self._add_products(sums / roots[:, None], sign)
            self.tensors["degrees"] -= sign * (counts.sum() - counts.count_nonzero())

    def _add_products(self, x: Tensor, sign: int) -> None:
        # NumPy computes only half of a symmetric product, but its threads then spin beside torch's.
        if len(x) >= NUMPY_ROWS:
            self.tensors["scatter"].add_(torch.from_numpy(x.numpy().T @ x.numpy()), alpha=sign)
        else:
            self.tensors["scatter"].addmm_(x.T, x, alpha=sign)


class StatisticsHead(Head):
    """A head whose whole state is `ClassStatistics`.

    Sums can be added and subtracted, so it merges, removes, cross-validates and learns from
    streams. A subclass implements `derive` and `forward`.

    Args:
        width: The length of a feature.
        settings: The method's settings, which include the head's own `Settings`.

    Example:
        ```python
        class EuclideanHead(cambium.StatisticsHead):
            needs_covariance = False

            def derive(self):
                return {"means": self.statistics.means}

            def forward(self, features):
                return -torch.cdist(features, self.derived["means"])
        ```
    """

    learns_from_streams = True
    needs_covariance: ClassVar[bool] = True
    """Whether `statistics.covariance` is kept, beside `statistics.means` and `counts`."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.statistics = ClassStatistics(width, self.needs_covariance)
        self._derived: tuple[int, dict[str, Tensor]] = (-1, {})

    @abstractmethod
    def derive(self) -> dict[str, Tensor]:
        """Compute from `self.statistics` the tensors that `forward` needs. They are never saved."""

    @property
    def derived(self) -> dict[str, Tensor]:
        """The result of `derive`, in float32 on the device. It is renewed after each change."""
        if self._derived[0] != self.statistics.revision:
            tensors = {name: t.to(self.device, torch.float32) for name, t in self.derive().items()}
            self._derived = (self.statistics.revision, tensors)
        return self._derived[1]

    def grow(self, classes: int) -> None:
        self.statistics.grow(classes)

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        self.statistics.add(features, labels)

    def remove(self, features: Tensor, labels: np.ndarray) -> None:
        self.statistics.add(features, labels, sign=-1)

    def keep_classes(self, labels: Tensor) -> None:
        self.statistics.select(labels)

    def merge(self, other: Self, labels: Tensor) -> None:
        self.statistics.absorb(other.statistics, labels)

    def subset(self, labels: Tensor | None = None) -> Self:
        # `keep_classes` replaces the sums, so they need no copy of their own.
        shared = {id(value): value for value in (self._derived, self.statistics.sums)}
        head = copy.deepcopy(self, shared)
        head.keep_classes(torch.arange(len(self.statistics.counts)) if labels is None else labels)
        return head

    def class_means(self, labels: list[int]) -> Tensor:
        return self.statistics.sums[labels] / self.statistics.counts[labels, None]


def oas_shrinkage(covariance: Tensor, samples: int) -> float:
    """Oracle approximating shrinkage (Chen, Wiesel, Eldar and Hero, 2010, eq. 23).

    As in scikit-learn, the terms in 2/d are left out. Unlike Ledoit and Wolf's rule it needs no
    fourth moments, so the sums above suffice.
    """
    squared_trace, trace_of_square = covariance.trace() ** 2, covariance.norm() ** 2
    spread = (samples + 1) * (trace_of_square - squared_trace / len(covariance))
    return min(1.0, float((trace_of_square + squared_trace) / spread)) if spread > 0 else 1.0


def shrunk(covariance: Tensor, shrinkage: float) -> Tensor:
    """Return (1 - ρ) Σ + ρ (tr Σ / d) I, or the identity if Σ is zero."""
    variance = float(covariance.diagonal().mean())
    result = (1 - shrinkage) * covariance
    result.diagonal().add_(shrinkage * variance or 1)
    return result


def whitening(statistics: ClassStatistics, shrinkage: float | None) -> tuple[Tensor, float]:
    """Return W, where W Wᵀ is the shrunk covariance's inverse, and a new photo's variance under W.

    The photos that W was fitted to vary by only t = tr(Wᵀ Σ W). Leaving one out, by Sherman and
    Morrison's formula, gives t / (1 - (1 - ρ) t / ν) for ν degrees of freedom.
    """
    covariance, degrees = statistics.covariance, statistics.degrees_of_freedom
    shrinkage = shrinkage or oas_shrinkage(covariance, degrees)
    matrix = _inverse_factor(shrunk(covariance, shrinkage)).T
    variance = float(covariance.diagonal().mean())
    if variance and shrinkage < MOSTLY_IDENTITY:  # (1 - ρ) Σ is the shrunk one less ρ v I
        identity = shrinkage * variance * float(matrix.norm(dim=0).double().square().sum())
        fitted = (len(matrix) - identity) / (1 - shrinkage)
    else:
        fitted = float(onednn.product(covariance.float(), matrix).mul_(matrix).sum())
    return matrix, fitted / max(1e-6, 1 - (1 - shrinkage) * fitted / max(1, degrees))


def _inverse_factor(symmetric: Tensor) -> Tensor:
    """Return L⁻¹ in float32, where L Lᵀ is the argument, which it may overwrite."""
    if len(symmetric) < NUMPY_ROWS:
        return _inverse_of_lower(torch.linalg.cholesky(symmetric.mT).float())  # LAPACK's layout
    from scipy import linalg  # it works in place, which at this size repays its import

    upper = linalg.cholesky(symmetric.numpy().T, overwrite_a=True, check_finite=False)
    return torch.from_numpy(linalg.lapack.strtri(upper.astype(np.float32), overwrite_c=1)[0].T)


def _inverse_of_lower(factor: Tensor) -> Tensor:
    """Invert a lower triangle by halves, which leaves most of the work to matrix products."""
    if len(factor) <= 128:
        return torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=False)
    half, inverse = len(factor) // 2, torch.zeros(factor.shape)
    first = inverse[:half, :half] = _inverse_of_lower(factor[:half, :half])
    second = inverse[half:, half:] = _inverse_of_lower(factor[half:, half:])
    inverse[half:, :half] = -onednn.product(
        second, onednn.product(factor[half:, :half].contiguous(), first)
    )
    return inverse
