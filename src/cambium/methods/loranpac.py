"""LoRanPAC: least squares on very many random features, within their leading singular vectors.

Peng, Elenter, Agterberg, Ribeiro and Vidal, "LoRanPAC: Low-rank Random Features and Pre-trained
Models for Bridging Theory and Practice in Continual Learning", arXiv 2410.00645.
"""

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy import linalg
from torch import Tensor
from torch.nn import functional as F

from cambium.engine.state import VariableState
from cambium.heads.ridge import RandomFeatureHead
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register
from cambium.nets.onednn import product
from cambium.parts.first_stage import AdaptationKind

NEGLIGIBLE = 1e-7  # of the largest eigenvalue: the products are rounded to float32


class LoRanPACHead(RandomFeatureHead):
    """Least squares within the leading singular vectors of all random features so far."""

    class Settings(RandomFeatureHead.Settings):
        width: int | None = Field(100_000, ge=1, le=10**6)
        rank: PositiveInt = 10_000
        """The most singular vectors that are kept."""
        kept_share: float = Field(0.75, gt=0, le=1)
        """Nor more than this share of the images seen, or of the width."""
        ridge: NonNegativeFloat = 0.0
        """λ, added to the squared singular values."""
        update_images: PositiveInt = 10_000
        """The most images that join the SVD at a time."""

    settings: Settings

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        # The rows s_i u_iᵀ stand for all features so far: both have the Gram matrix U s² Uᵀ.
        nothing = torch.zeros(0, self.projection.width)
        self.kept = VariableState(
            rows=nothing, sums=nothing.clone(), squares=torch.zeros(0), seen=torch.tensor(0)
        )

    def add(self, features: Tensor, labels: np.ndarray) -> None:
        kept = self.kept.tensors
        most = self.settings.update_images
        kept["sums"] = F.pad(kept["sums"], (0, 0, 0, self.weight.shape[1] - len(kept["sums"])))
        for block, of in zip(features.split(most), torch.tensor(labels).split(most), strict=True):
            rows = torch.cat([kept["rows"], *self.projection.in_blocks(block)])
            kept["sums"].index_add_(0, of, rows[-len(of) :])
            kept["seen"] += len(of)
            self._truncate(rows)
        # W = U (s² + λ)⁻¹ Uᵀ HᵀY
        rows, squares = kept["rows"], kept["squares"]
        inner = product(kept["sums"], rows.T) / (squares * (squares + self.settings.ridge))
        self.weight.copy_((inner @ rows).T)

    def _truncate(self, rows: Tensor) -> None:
        """Keep the rows' leading singular vectors, by the smaller of the two Gram matrices."""
        settings = self.settings
        kept = self.kept.tensors
        wide = len(rows) < rows.shape[1]
        old = len(kept["squares"])
        if wide:  # the old rows are orthogonal already
            gram = torch.cat([torch.diag(kept["squares"]), torch.zeros(old, len(rows) - old)], 1)
            gram = torch.cat([gram, product(rows[old:], rows.T)])
        else:
            gram = product(rows.T.contiguous(), rows)
        spectrum = linalg.eigh(gram.double().numpy(), lower=True, driver="evd", check_finite=False)
        squares, vectors = (torch.from_numpy(part).float() for part in spectrum)
        share = round(settings.kept_share * min(int(kept["seen"]), rows.shape[1]))
        count = max(1, min(settings.rank, share, int((squares > NEGLIGIBLE * squares[-1]).sum())))
        squares = squares[-count:].clone()
        vectors = vectors[:, -count:].T.contiguous()
        kept["rows"] = product(vectors, rows) if wide else squares.sqrt()[:, None] * vectors
        kept["squares"] = squares


@register("loranpac")
class LoRanPAC(AdaptedMethod):
    """Least squares on very many random features, by a running truncated SVD."""

    class Settings(LoRanPACHead.Settings, AdaptedMethod.Settings):
        adaptation: AdaptationKind = "none"

    head_class = LoRanPACHead
