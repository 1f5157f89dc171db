"""Class means and a pooled covariance from float64 sums, which no order of arrival can change."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.engine.state import VariableState

BLOCK_ROWS = 4096  # converted to float64 at a time


class ClassStatistics(VariableState):
    """Per class n and Σx; with `pooled`, also Σxxᵀ over all classes."""

    def __init__(self, width: int, pooled: bool = False) -> None:
        super().__init__(
            counts=torch.zeros(0, dtype=torch.int64),
            sums=torch.zeros(0, width, dtype=torch.float64),
        )
        if pooled:
            self.tensors["products"] = torch.zeros(width, width, dtype=torch.float64)

    def grow(self, classes: int) -> None:
        added = classes - len(self.counts)
        self.tensors["counts"] = F.pad(self.counts, (0, added))
        self.tensors["sums"] = F.pad(self.tensors["sums"], (0, 0, 0, added))

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        blocks = zip(
            features.split(BLOCK_ROWS), torch.tensor(labels).split(BLOCK_ROWS), strict=True
        )
        for block, rows in blocks:
            x = block.double()
            self.tensors["counts"] += torch.bincount(rows, minlength=len(self.counts))
            self.tensors["sums"].index_add_(0, rows, x)
            if "products" in self.tensors:
                # NumPy sees that the product is symmetric and computes half of it.
                self.tensors["products"] += torch.from_numpy(x.numpy().T @ x.numpy())

    @property
    def counts(self) -> Tensor:
        return self.tensors["counts"]

    @property
    def means(self) -> Tensor:
        return self.tensors["sums"] / self.counts.clamp(min=1)[:, None]

    @property
    def degrees_of_freedom(self) -> int:
        return int(self.counts.sum() - self.counts.count_nonzero())

    @property
    def covariance(self) -> Tensor:
        """Within classes, unbiased. Zero where no class has two different features."""
        products = self.tensors["products"]
        scatter = products - self.means.T @ self.tensors["sums"]
        if scatter.trace() <= 1e-10 * products.trace():  # only the subtraction's rounding is left
            return torch.zeros_like(scatter)
        return scatter / self.degrees_of_freedom


def oas_shrinkage(covariance: Tensor, samples: int) -> float:
    """Oracle approximating shrinkage (Chen, Wiesel, Eldar and Hero, 2010, eq. 23).

    As in scikit-learn, the terms in 2/d are left out. Unlike Ledoit and Wolf's rule it needs no
    fourth moments, so the sums above suffice.
    """
    squared_trace, trace_of_square = covariance.trace() ** 2, covariance.square().sum()
    spread = (samples + 1) * (trace_of_square - squared_trace / len(covariance))
    return min(1.0, float((trace_of_square + squared_trace) / spread)) if spread > 0 else 1.0


def shrunk(covariance: Tensor, shrinkage: float) -> Tensor:
    """(1 - ρ) Σ + ρ (tr Σ / d) I; the identity if Σ is zero."""
    variance = float(covariance.diagonal().mean())
    identity = torch.eye(len(covariance), dtype=covariance.dtype)
    return (1 - shrinkage) * covariance + shrinkage * variance * identity if variance else identity
