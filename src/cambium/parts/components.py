"""Sets of vectors that grow by stage, each new one orthogonal to those before it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Components(nn.Module):
    """(sets, count, width). Only the newest stage's vectors are trained."""

    def __init__(self, sets: int, width: int) -> None:
        super().__init__()
        self.stages = nn.ParameterList()
        self.sets, self.width = sets, width

    def grow(self, count: int) -> None:
        """Gram-Schmidt. Trained vectors are no longer orthogonal, so it is only nearly exact."""
        basis = torch.empty(self.sets, 0, self.width)
        if self.stages:
            basis = F.normalize(self().detach().cpu(), dim=-1)
        for _ in range(count):
            draw = torch.randn(self.sets, 1, self.width)
            basis = torch.cat([basis, F.normalize(draw - draw @ basis.mT @ basis, dim=-1)], 1)
        self.stages.requires_grad_(False)
        self.stages.append(nn.Parameter(basis[:, -count:].clone()))

    def forward(self) -> Tensor:
        return torch.cat(list(self.stages), 1)

    def penalty(self) -> Tensor:
        """Σ over sets of mean((X Xᵀ - I)²)."""
        vectors = self()
        identity = torch.eye(vectors.shape[1], device=vectors.device)
        return (vectors @ vectors.mT - identity).square().mean((1, 2)).sum()
