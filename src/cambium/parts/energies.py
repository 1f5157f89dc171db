"""A layer's updates in E²-LoRA: those kept, in order of energy, and the one being trained."""

import math

import torch
from torch import Tensor, nn

from cambium.engine.state import VariableState
from cambium.nets.onednn import product

STEP = 1e-5  # of the share of its energy that each stage keeps


class EnergyComponents(VariableState):
    """The sum of the updates is `directions` (k, outputs)ᵀ @ `inputs` (k, inputs).

    The directions are orthonormal. `shares` is, for each component, the share of its stage's
    energy that the stronger ones before it hold.
    """

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__(
            directions=torch.zeros(0, outputs),
            inputs=torch.zeros(0, inputs),
            shares=torch.zeros(0, dtype=torch.float64),
        )

    @property
    def update(self) -> Tensor:
        return self.tensors["directions"].T @ self.tensors["inputs"]

    def add(self, update: Tensor, covariance: Tensor) -> None:
        """The principal components of the outputs of `update`, for inputs of this covariance."""
        basis, square = torch.linalg.qr(update.double())
        energies, turn = torch.linalg.eigh(square @ covariance.double() @ square.T)
        energies, turn = energies.flip(0).clamp(min=0), turn.flip(1).T
        if not energies.any():
            return
        new = {
            "directions": (turn @ basis.T).float(),
            "inputs": (turn @ square).float(),
            "shares": (energies.cumsum(0) - energies) / energies.sum(),
        }
        self.tensors = {name: torch.cat([old, new[name]]) for name, old in self.tensors.items()}

    def cut(self, most: int) -> None:
        """Every stage keeps the same share of its energy: the largest that fits in `most` rows."""
        shares, steps = self.tensors["shares"], 1
        if len(shares) > most:
            steps = math.floor((1 - float(shares.sort().values[most])) / STEP) + 1
        kept = shares <= max(0, 1 - steps * STEP)
        self.tensors = {name: tensor[kept] for name, tensor in self.tensors.items()}


class FullRank(nn.Module):
    """The first stage's B A, of the rank of the outputs.

    SGD never leaves the span of the first A's columns. So with A = Q R, training R and B Q gives
    the same product from a third of the parameters.
    """

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        start = torch.empty(outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
        self.down = nn.Parameter(torch.linalg.cholesky(start.T @ start, upper=True).contiguous())
        self.up = nn.Parameter(torch.zeros(outputs, inputs))

    def forward(self) -> Tensor:
        return product(self.up, self.down)

    def gradients(self, of_weight: Tensor) -> dict[str, Tensor]:
        down = product(self.up.T.contiguous(), of_weight)
        return {"up": product(of_weight, self.down.T), "down": down}


class Complement(nn.Module):
    """A later stage's B A, for a fixed B that spans all directions but those `taken`.

    Under SGD, training A equals training B A itself on gradients without those directions.
    """

    taken: Tensor

    def __init__(self, taken: Tensor, inputs: int) -> None:
        super().__init__()
        self.register_buffer("taken", taken)
        self.update = nn.Parameter(torch.zeros(taken.shape[1], inputs))

    def forward(self) -> Tensor:
        return self.update

    def gradients(self, of_weight: Tensor) -> dict[str, Tensor]:
        inside = product(self.taken.T.contiguous(), product(self.taken, of_weight))
        return {"update": of_weight - inside}
