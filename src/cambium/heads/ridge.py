"""Ridge regression on random features, from sums.

The algebra is SciPy's, in float64 on the CPU: it has a symmetric product that works in place, and
on AMD processors it factorises twice as fast as torch's.
"""

from collections.abc import Callable, Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy import linalg
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.state import VariableState
from cambium.heads.base import Head
from cambium.nets import onednn

Width = Annotated[int, Field(ge=1, le=50_000)]
"""Of features whose Gram matrix is kept: it takes 20 GB at the limit."""

BLOCK_VALUES = 2**25  # of wide features at a time
LEAST_RIDGE = 1e-13  # of the trace: a smaller one is lost in the rounding of the sums
RIDGES = 10.0 ** np.arange(8, -9, -1)
CONVERGED = 1e-2  # the change in a solution, from one λ to the next


class RandomFeatures(nn.Module):
    """h = activation(R f) for a fixed R, standard normal or as `nn.Linear` starts.

    Without a width it leaves the features as they are.
    """

    matrix: Tensor

    def __init__(
        self,
        inputs: int,
        width: int | None,
        activation: Callable[[Tensor], Tensor] = F.relu,
        uniform: bool = False,
    ) -> None:
        super().__init__()
        self.width = width or inputs
        self.activation = activation
        matrix = torch.empty(width or 0, inputs)
        bound = inputs**-0.5
        self.register_buffer(
            "matrix", matrix.uniform_(-bound, bound) if uniform else matrix.normal_()
        )

    def forward(self, features: Tensor) -> Tensor:
        if not len(self.matrix):
            return features
        return self.activation(onednn.product(features, self.matrix.T))

    def in_blocks(self, features: Tensor) -> Iterator[Tensor]:
        """Yield h for consecutive blocks of rows, on the device of `features`."""
        for block in features.split(max(1, BLOCK_VALUES // self.width)):
            yield self(block.to(self.matrix.device)).to(features.device)

    def through(self, features: Tensor, weight: Tensor) -> Tensor:
        """Return h @ weight, without holding all of h at once."""
        return torch.cat([onednn.product(h, weight) for h in self.in_blocks(features)])


class RandomFeatureHead(Head):
    """A linear layer on random features. A subclass's `add` solves for its `weight`."""

    class Settings(Head.Settings):
        width: Width | None = 10_000
        """The number of random features; null for the features as they are."""
        unit_rows: bool = False
        """Score by the cosine to each class's weights, as PILOT does."""

    weight: Tensor
    """(random features, classes)"""
    settings: Settings

    def __init__(self, width: int, settings: Settings, uniform: bool = False) -> None:
        super().__init__(width, settings)
        self.projection = RandomFeatures(width, settings.width, uniform=uniform)

    def grow(self, classes: int) -> None:
        weight = torch.zeros(self.projection.width, classes, device=self.device)
        self.register_buffer("weight", weight)

    def forward(self, features: Tensor) -> Tensor:
        if self.settings.unit_rows:  # the length of h is the same for every class
            return self.projection.through(features, F.normalize(self.weight, dim=0))
        return self.projection.through(features, self.weight)


class RidgeSums(VariableState):
    """G = Σ h hᵀ, as its upper triangle, and each class's Σ h, which together are (HᵀY)ᵀ."""

    def __init__(self, width: int, classes: int = 0) -> None:
        super().__init__(
            gram=torch.zeros(width, width, dtype=torch.float64),
            sums=torch.zeros(classes, width, dtype=torch.float64),
        )

    def grow(self, classes: int) -> None:
        sums = self.tensors["sums"]
        self.tensors["sums"] = F.pad(sums, (0, 0, 0, classes - len(sums)))

    def add(
        self, projection: RandomFeatures, features: Tensor, labels: np.ndarray, sign: int = 1
    ) -> None:
        """Add the random features of these features, or with a sign of -1 take them away."""
        rows = torch.tensor(labels)
        for block in projection.in_blocks(features):
            h = block.cpu().double()
            self.tensors["sums"].index_add_(0, rows[: len(h)], h, alpha=sign)
            _add_products(self.tensors["gram"], h.T, sign)
            rows = rows[len(h) :]

    def solve(self, ridge: float) -> Tensor:
        """Return the weights (G + λI)⁻¹ HᵀY, as (width, classes) in float32."""
        return _solve(self.tensors["gram"], ridge, self.tensors["sums"].T).float()


def best_ridge(h: Tensor, labels: np.ndarray, fitted: int) -> float:
    """Return the λ of `RIDGES` with the least squared error on the rows after the `fitted` ones.

    With fewer rows than columns it solves for the rows' weights, which is the smaller system.
    It stops once a smaller λ no longer changes the solution.
    """
    h, targets = h.double(), F.one_hot(torch.tensor(labels)).double()
    targets, fit, held = targets[:, targets.any(0)], h[:fitted], h[fitted:]
    dual = fitted < h.shape[1]
    square = torch.zeros(min(fit.shape), min(fit.shape), dtype=torch.float64)
    _add_products(square, fit if dual else fit.T)
    right = targets[:fitted] if dual else fit.T @ targets[:fitted]
    errors, before = [], torch.zeros_like(right)
    for ridge in RIDGES:
        solution = _solve(square, ridge, right)
        weight = fit.T @ solution if dual else solution
        errors.append(float(F.mse_loss(held @ weight, targets[fitted:])))
        if (solution - before).norm() <= CONVERGED * solution.norm():
            break
        before = solution
    return float(RIDGES[np.argmin(errors)])


def _add_products(upper: Tensor, x: Tensor, sign: int = 1) -> None:
    """Add sign x xᵀ to the upper triangle. BLAS reads a C array as its transpose."""
    lying = x.T.is_contiguous()
    columns = x.numpy() if lying else x.numpy().T
    linalg.blas.dsyrk(sign, columns, 1, upper.numpy().T, trans=not lying, lower=1, overwrite_c=1)


def _solve(upper: Tensor, ridge: float, right: Tensor) -> Tensor:
    shifted = upper.clone()
    shifted.diagonal().add_(max(ridge, LEAST_RIDGE * float(upper.trace())))
    factor = linalg.cho_factor(shifted.numpy().T, lower=True, overwrite_a=True, check_finite=False)
    return torch.from_numpy(linalg.cho_solve(factor, right.numpy(), check_finite=False))
